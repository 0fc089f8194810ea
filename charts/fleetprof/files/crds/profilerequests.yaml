# Generated from the models in fleetprof.api by `python -m tools.generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: profilerequests.fleetprof.dev
spec:
  group: fleetprof.dev
  scope: Namespaced
  names:
    kind: ProfileRequest
    listKind: ProfileRequestList
    plural: profilerequests
    singular: profilerequest
    shortNames:
    - preq
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Requester
      type: string
      jsonPath: .spec.requester
    - name: Policy
      type: string
      jsonPath: .spec.policy
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: 'A ProfileRequest lets its creator fetch one profile, within a minute: of its own
          namespace, or from fleetprof''s namespace of any. `fleetprof fetch` makes it, and the operator
          deletes it.'
        required:
        - spec
        properties:
          spec:
            description: Who asks for which samples. It can't change.
            type: object
            properties:
              requester:
                description: The name of the user who creates the request, as `kubectl auth whoami` prints
                  it. The admission policy refuses any other.
                type: string
                maxLength: 1024
                minLength: 1
              secretHash:
                description: The SHA-256 of the secret that redeems the request, in hex.
                type: string
                maxLength: 64
                x-kubernetes-validations:
                - message: must be a SHA-256 in 64 lower-case hex digits
                  rule: self.matches('^[0-9a-f]{64}$')
              policy:
                description: 'Whose samples: a ProfilingPolicy''s NAME, or a PodProfilingPolicy''s NAMESPACE/NAME.
                  It need not exist any more.'
                type: string
                maxLength: 317
                x-kubernetes-validations:
                - message: must be a ProfilingPolicy's NAME, or a PodProfilingPolicy's NAMESPACE/NAME
                  rule: self.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?/)?[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$')
              profile:
                description: 'The kind of profile: OnCPU or OffCPU.'
                type: string
                enum:
                - OnCPU
                - OffCPU
              fromAgeMs:
                description: The start of the span, in milliseconds before the request was created.
                type: integer
                anyOf:
                - enum:
                  - a whole number from 0 to 604800000, such as 300000
                - not:
                    not:
                      maxLength: 0
                      multipleOf: 1
                x-kubernetes-validations:
                - message: must be a whole number from 0 to 604800000, such as 300000
                  rule: self >= 0 && self <= 604800000
              toAgeMs:
                description: The end of the span, likewise.
                type: integer
                anyOf:
                - enum:
                  - a whole number from 0 to 604800000, such as 300000
                - not:
                    not:
                      maxLength: 0
                      multipleOf: 1
                x-kubernetes-validations:
                - message: must be a whole number from 0 to 604800000, such as 300000
                  rule: self >= 0 && self <= 604800000
              namespace:
                description: Only this namespace's pods. A request outside fleetprof's own namespace reads
                  just the namespace that it is in, whatever this says.
                type: string
                maxLength: 63
                x-kubernetes-validations:
                - message: must be a namespace's name of at most 63 lower-case letters, digits and '-',
                    with a letter or digit at each end, such as shop
                  rule: self.matches('^[a-z0-9]([-a-z0-9]*[a-z0-9])?$')
              workload:
                description: 'Only this workload: NAME, or KIND/NAME such as Deployment/web.'
                type: string
                maxLength: 317
                x-kubernetes-validations:
                - message: must be from 1 to 317 characters of ASCII, without spaces
                  rule: self.matches('^[!-~]+$')
              revision:
                description: Only this revision of a workload.
                type: string
                maxLength: 317
                x-kubernetes-validations:
                - message: must be from 1 to 317 characters of ASCII, without spaces
                  rule: self.matches('^[!-~]+$')
              pod:
                description: Only this pod.
                type: string
                maxLength: 253
                x-kubernetes-validations:
                - message: must be a name of at most 253 lower-case letters, digits, '-' and '.', with
                    a letter or digit at each end and around each '.', such as web-1
                  rule: self.matches('^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$')
              container:
                description: Only containers of this name.
                type: string
                maxLength: 63
                x-kubernetes-validations:
                - message: must be a container's name of at most 63 lower-case letters, digits and '-',
                    with a letter or digit at each end, such as server
                  rule: self.matches('^[a-z0-9]([-a-z0-9]*[a-z0-9])?$')
              nodes:
                description: 'Only these nodes, at most 1000. Left out: all.'
                type: array
                items:
                  type: string
                  maxLength: 253
                  x-kubernetes-validations:
                  - message: must be a name of at most 253 lower-case letters, digits, '-' and '.', with
                      a letter or digit at each end and around each '.', such as web-1
                    rule: self.matches('^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$')
                maxItems: 1000
              timestamps:
                description: Keep the time of each sample of a Stream profile.
                type: boolean
            required:
            - requester
            - secretHash
            - policy
            - profile
            - fromAgeMs
            - toAgeMs
            x-kubernetes-validations:
            - message: fromAgeMs must be greater than toAgeMs
              rule: self.fromAgeMs > self.toAgeMs
            - rule: self == oldSelf
              message: 'a ProfileRequest can''t be changed: create another'
