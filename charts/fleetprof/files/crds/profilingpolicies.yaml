# Generated from the models in fleetprof.api by `python -m tools.generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: profilingpolicies.fleetprof.dev
spec:
  group: fleetprof.dev
  scope: Cluster
  names:
    kind: ProfilingPolicy
    listKind: ProfilingPolicyList
    plural: profilingpolicies
    singular: profilingpolicy
    shortNames:
    - pp
    categories:
    - fleetprof
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Hz
      type: integer
      jsonPath: .status.summary.frequencyHz
    - name: Nodes
      type: integer
      jsonPath: .status.summary.profilingNodes
    - name: Targets
      type: integer
      jsonPath: .status.summary.targets
    - name: Tax
      type: string
      jsonPath: .status.summary.worstCPUTax
    - name: Budget
      type: string
      jsonPath: .spec.budget.maxCPUTax
    - name: Drops
      type: string
      jsonPath: .status.summary.worstDropRate
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: OverBudget
      type: string
      jsonPath: .status.conditions[?(@.type=="OverBudget")].status
    - name: Throttled
      type: string
      jsonPath: .status.conditions[?(@.type=="Throttled")].status
    - name: Action
      type: string
      jsonPath: .spec.budget.action
      priority: 1
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: A ProfilingPolicy samples the CPU stacks of chosen processes on chosen nodes. Its
          status says what that costs on each node, and whether samples were lost.
        required:
        - spec
        properties:
          spec:
            description: What to profile, on which nodes, and at what cost.
            type: object
            properties:
              nodeSelector:
                description: 'The nodes to profile, by their labels. Left out: every node. An empty selector
                  is refused.'
                type: object
                properties:
                  matchLabels:
                    description: Labels that must all be present, with these values.
                    type: object
                    additionalProperties:
                      maxLength: 63
                      nullable: true
                      type: string
                      x-kubernetes-validations:
                      - message: must be a label value of at most 63 letters, digits, '-', '_' and '.',
                          with a letter or digit at each end, such as web
                        rule: self.matches('^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$')
                    maxProperties: 32
                    x-kubernetes-validations:
                    - message: each key must be a label key, such as pool or topology.kubernetes.io/zone
                      rule: self.all(k, size(k) <= 317 && k.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'))
                    - message: each value must be a label value of at most 63 letters, digits, '-', '_'
                        and '.', with a letter or digit at each end, such as web
                      rule: self.all(k, type(self[k]) == string)
                  matchExpressions:
                    description: Requirements on labels that must all hold.
                    type: array
                    items:
                      type: object
                      properties:
                        key:
                          description: The label to look at.
                          type: string
                          maxLength: 317
                          x-kubernetes-validations:
                          - message: must be a label key, such as pool or topology.kubernetes.io/zone
                            rule: self.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$')
                        operator:
                          description: In, NotIn, Exists or DoesNotExist. NotIn also holds where the label
                            is absent.
                          type: string
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                        values:
                          description: The values for In and NotIn. The other two take none.
                          type: array
                          items:
                            type: string
                            maxLength: 63
                            x-kubernetes-validations:
                            - message: must be a label value of at most 63 letters, digits, '-', '_' and
                                '.', with a letter or digit at each end, such as web
                              rule: self.matches('^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$')
                          maxItems: 256
                      required:
                      - key
                      - operator
                      x-kubernetes-validations:
                      - message: 'In and NotIn need values, such as values: [web]; Exists and DoesNotExist
                          take none'
                        rule: (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values)
                          > 0)
                    maxItems: 32
                x-kubernetes-validations:
                - message: 'needs matchLabels or matchExpressions, such as {matchLabels: {pool: web}};
                    to select everything, leave the selector out'
                  rule: (has(self.matchLabels) && size(self.matchLabels) > 0) || (has(self.matchExpressions)
                    && size(self.matchExpressions) > 0)
              nodeNames:
                description: The nodes to profile, by name. With nodeSelector, a node must match both.
                  From 1 to 1000 names.
                type: array
                items:
                  type: string
                  maxLength: 253
                  x-kubernetes-validations:
                  - message: must be a name of at most 253 lower-case letters, digits, '-' and '.', with
                      a letter or digit at each end and around each '.', such as web-1
                    rule: self.matches('^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$')
                maxItems: 1000
                x-kubernetes-validations:
                - message: needs a node's name, such as [worker-1]; for every node, leave nodeNames out
                  rule: size(self) > 0
              target:
                description: 'What to profile on each node: the union of pods, cgroups and pids, or all:
                  true. Nothing outside the agent''s --cgroup-root is ever sampled.'
                type: object
                anyOf:
                - enum:
                  - 'no unknown field: the fields here are pods, cgroups, pids, all, exclude'
                - not:
                    not:
                      anyOf:
                      - maxProperties: 0
                      - maxProperties: 1
                        required:
                        - pods
                      - maxProperties: 1
                        required:
                        - cgroups
                      - maxProperties: 1
                        required:
                        - pids
                      - maxProperties: 1
                        required:
                        - all
                      - maxProperties: 1
                        required:
                        - exclude
                      - maxProperties: 2
                        required:
                        - pods
                        - cgroups
                      - maxProperties: 2
                        required:
                        - pods
                        - pids
                      - maxProperties: 2
                        required:
                        - pods
                        - all
                      - maxProperties: 2
                        required:
                        - pods
                        - exclude
                      - maxProperties: 2
                        required:
                        - cgroups
                        - pids
                      - maxProperties: 2
                        required:
                        - cgroups
                        - all
                      - maxProperties: 2
                        required:
                        - cgroups
                        - exclude
                      - maxProperties: 2
                        required:
                        - pids
                        - all
                      - maxProperties: 2
                        required:
                        - pids
                        - exclude
                      - maxProperties: 2
                        required:
                        - all
                        - exclude
                      - maxProperties: 3
                        required:
                        - pods
                        - cgroups
                        - pids
                      - maxProperties: 3
                        required:
                        - pods
                        - cgroups
                        - all
                      - maxProperties: 3
                        required:
                        - pods
                        - cgroups
                        - exclude
                      - maxProperties: 3
                        required:
                        - pods
                        - pids
                        - all
                      - maxProperties: 3
                        required:
                        - pods
                        - pids
                        - exclude
                      - maxProperties: 3
                        required:
                        - pods
                        - all
                        - exclude
                      - maxProperties: 3
                        required:
                        - cgroups
                        - pids
                        - all
                      - maxProperties: 3
                        required:
                        - cgroups
                        - pids
                        - exclude
                      - maxProperties: 3
                        required:
                        - cgroups
                        - all
                        - exclude
                      - maxProperties: 3
                        required:
                        - pids
                        - all
                        - exclude
                      - maxProperties: 4
                        required:
                        - pods
                        - cgroups
                        - pids
                        - all
                      - maxProperties: 4
                        required:
                        - pods
                        - cgroups
                        - pids
                        - exclude
                      - maxProperties: 4
                        required:
                        - pods
                        - cgroups
                        - all
                        - exclude
                      - maxProperties: 4
                        required:
                        - pods
                        - pids
                        - all
                        - exclude
                      - maxProperties: 4
                        required:
                        - cgroups
                        - pids
                        - all
                        - exclude
                      - maxProperties: 5
                        required:
                        - pods
                        - cgroups
                        - pids
                        - all
                        - exclude
                properties:
                  pods:
                    description: 'Pods to profile, followed as they come, go and are relabelled. Every
                      field given must match. An empty one is refused; for every pod, say all: true in
                      it.'
                    type: object
                    anyOf:
                    - enum:
                      - 'no unknown field: pods takes only namespaces, namespaceSelector, selector, containers,
                        all'
                    - not:
                        not:
                          anyOf:
                          - maxProperties: 0
                          - maxProperties: 1
                            required:
                            - namespaces
                          - maxProperties: 1
                            required:
                            - namespaceSelector
                          - maxProperties: 1
                            required:
                            - selector
                          - maxProperties: 1
                            required:
                            - containers
                          - maxProperties: 1
                            required:
                            - all
                          - maxProperties: 2
                            required:
                            - namespaces
                            - namespaceSelector
                          - maxProperties: 2
                            required:
                            - namespaces
                            - selector
                          - maxProperties: 2
                            required:
                            - namespaces
                            - containers
                          - maxProperties: 2
                            required:
                            - namespaces
                            - all
                          - maxProperties: 2
                            required:
                            - namespaceSelector
                            - selector
                          - maxProperties: 2
                            required:
                            - namespaceSelector
                            - containers
                          - maxProperties: 2
                            required:
                            - namespaceSelector
                            - all
                          - maxProperties: 2
                            required:
                            - selector
                            - containers
                          - maxProperties: 2
                            required:
                            - selector
                            - all
                          - maxProperties: 2
                            required:
                            - containers
                            - all
                          - maxProperties: 3
                            required:
                            - namespaces
                            - namespaceSelector
                            - selector
                          - maxProperties: 3
                            required:
                            - namespaces
                            - namespaceSelector
                            - containers
                          - maxProperties: 3
                            required:
                            - namespaces
                            - namespaceSelector
                            - all
                          - maxProperties: 3
                            required:
                            - namespaces
                            - selector
                            - containers
                          - maxProperties: 3
                            required:
                            - namespaces
                            - selector
                            - all
                          - maxProperties: 3
                            required:
                            - namespaces
                            - containers
                            - all
                          - maxProperties: 3
                            required:
                            - namespaceSelector
                            - selector
                            - containers
                          - maxProperties: 3
                            required:
                            - namespaceSelector
                            - selector
                            - all
                          - maxProperties: 3
                            required:
                            - namespaceSelector
                            - containers
                            - all
                          - maxProperties: 3
                            required:
                            - selector
                            - containers
                            - all
                          - maxProperties: 4
                            required:
                            - namespaces
                            - namespaceSelector
                            - selector
                            - containers
                          - maxProperties: 4
                            required:
                            - namespaces
                            - namespaceSelector
                            - selector
                            - all
                          - maxProperties: 4
                            required:
                            - namespaces
                            - namespaceSelector
                            - containers
                            - all
                          - maxProperties: 4
                            required:
                            - namespaces
                            - selector
                            - containers
                            - all
                          - maxProperties: 4
                            required:
                            - namespaceSelector
                            - selector
                            - containers
                            - all
                          - maxProperties: 5
                            required:
                            - namespaces
                            - namespaceSelector
                            - selector
                            - containers
                            - all
                    properties:
                      namespaces:
                        description: 'The pods'' namespaces, by name. Left out: any namespace. From 1
                          to 1000 names.'
                        type: array
                        items:
                          type: string
                          maxLength: 63
                          x-kubernetes-validations:
                          - message: must be a namespace's name of at most 63 lower-case letters, digits
                              and '-', with a letter or digit at each end, such as shop
                            rule: self.matches('^[a-z0-9]([-a-z0-9]*[a-z0-9])?$')
                        maxItems: 1000
                        x-kubernetes-validations:
                        - message: needs a namespace's name, such as [shop]; or leave namespaces out
                          rule: size(self) > 0
                      namespaceSelector:
                        description: The pods' namespaces, by their labels. With namespaces, a namespace
                          must match both. An empty selector is refused.
                        type: object
                        anyOf:
                        - enum:
                          - 'no unknown field: a selector takes matchLabels and matchExpressions, such
                            as {matchLabels: {app: checkout}}'
                        - not:
                            not:
                              anyOf:
                              - maxProperties: 0
                              - maxProperties: 1
                                required:
                                - matchLabels
                              - maxProperties: 1
                                required:
                                - matchExpressions
                              - maxProperties: 2
                                required:
                                - matchLabels
                                - matchExpressions
                        properties:
                          matchLabels:
                            description: Labels that must all be present, with these values.
                            type: object
                            additionalProperties:
                              maxLength: 63
                              nullable: true
                              type: string
                              x-kubernetes-validations:
                              - message: must be a label value of at most 63 letters, digits, '-', '_'
                                  and '.', with a letter or digit at each end, such as web
                                rule: self.matches('^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$')
                            maxProperties: 32
                            x-kubernetes-validations:
                            - message: each key must be a label key, such as pool or topology.kubernetes.io/zone
                              rule: self.all(k, size(k) <= 317 && k.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'))
                            - message: each value must be a label value of at most 63 letters, digits,
                                '-', '_' and '.', with a letter or digit at each end, such as web
                              rule: self.all(k, type(self[k]) == string)
                          matchExpressions:
                            description: Requirements on labels that must all hold.
                            type: array
                            items:
                              type: object
                              properties:
                                key:
                                  description: The label to look at.
                                  type: string
                                  maxLength: 317
                                  x-kubernetes-validations:
                                  - message: must be a label key, such as pool or topology.kubernetes.io/zone
                                    rule: self.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$')
                                operator:
                                  description: In, NotIn, Exists or DoesNotExist. NotIn also holds where
                                    the label is absent.
                                  type: string
                                  enum:
                                  - In
                                  - NotIn
                                  - Exists
                                  - DoesNotExist
                                values:
                                  description: The values for In and NotIn. The other two take none.
                                  type: array
                                  items:
                                    type: string
                                    maxLength: 63
                                    x-kubernetes-validations:
                                    - message: must be a label value of at most 63 letters, digits, '-',
                                        '_' and '.', with a letter or digit at each end, such as web
                                      rule: self.matches('^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$')
                                  maxItems: 256
                              required:
                              - key
                              - operator
                              x-kubernetes-validations:
                              - message: 'In and NotIn need values, such as values: [web]; Exists and
                                  DoesNotExist take none'
                                rule: (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values)
                                  > 0)
                            maxItems: 32
                        x-kubernetes-preserve-unknown-fields: true
                        x-kubernetes-validations:
                        - message: 'needs matchLabels or matchExpressions, such as {matchLabels: {pool:
                            web}}; to select everything, leave the selector out'
                          rule: (has(self.matchLabels) && size(self.matchLabels) > 0) || (has(self.matchExpressions)
                            && size(self.matchExpressions) > 0)
                      selector:
                        description: 'The pods, by their labels, as in a Deployment''s spec.selector.
                          Left out: any pod. An empty selector is refused.'
                        type: object
                        anyOf:
                        - enum:
                          - 'no unknown field: a selector takes matchLabels and matchExpressions, such
                            as {matchLabels: {app: checkout}}'
                        - not:
                            not:
                              anyOf:
                              - maxProperties: 0
                              - maxProperties: 1
                                required:
                                - matchLabels
                              - maxProperties: 1
                                required:
                                - matchExpressions
                              - maxProperties: 2
                                required:
                                - matchLabels
                                - matchExpressions
                        properties:
                          matchLabels:
                            description: Labels that must all be present, with these values.
                            type: object
                            additionalProperties:
                              maxLength: 63
                              nullable: true
                              type: string
                              x-kubernetes-validations:
                              - message: must be a label value of at most 63 letters, digits, '-', '_'
                                  and '.', with a letter or digit at each end, such as web
                                rule: self.matches('^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$')
                            maxProperties: 32
                            x-kubernetes-validations:
                            - message: each key must be a label key, such as pool or topology.kubernetes.io/zone
                              rule: self.all(k, size(k) <= 317 && k.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'))
                            - message: each value must be a label value of at most 63 letters, digits,
                                '-', '_' and '.', with a letter or digit at each end, such as web
                              rule: self.all(k, type(self[k]) == string)
                          matchExpressions:
                            description: Requirements on labels that must all hold.
                            type: array
                            items:
                              type: object
                              properties:
                                key:
                                  description: The label to look at.
                                  type: string
                                  maxLength: 317
                                  x-kubernetes-validations:
                                  - message: must be a label key, such as pool or topology.kubernetes.io/zone
                                    rule: self.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$')
                                operator:
                                  description: In, NotIn, Exists or DoesNotExist. NotIn also holds where
                                    the label is absent.
                                  type: string
                                  enum:
                                  - In
                                  - NotIn
                                  - Exists
                                  - DoesNotExist
                                values:
                                  description: The values for In and NotIn. The other two take none.
                                  type: array
                                  items:
                                    type: string
                                    maxLength: 63
                                    x-kubernetes-validations:
                                    - message: must be a label value of at most 63 letters, digits, '-',
                                        '_' and '.', with a letter or digit at each end, such as web
                                      rule: self.matches('^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$')
                                  maxItems: 256
                              required:
                              - key
                              - operator
                              x-kubernetes-validations:
                              - message: 'In and NotIn need values, such as values: [web]; Exists and
                                  DoesNotExist take none'
                                rule: (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values)
                                  > 0)
                            maxItems: 32
                        x-kubernetes-preserve-unknown-fields: true
                        x-kubernetes-validations:
                        - message: 'needs matchLabels or matchExpressions, such as {matchLabels: {pool:
                            web}}; to select everything, leave the selector out'
                          rule: (has(self.matchLabels) && size(self.matchLabels) > 0) || (has(self.matchExpressions)
                            && size(self.matchExpressions) > 0)
                      containers:
                        description: 'The containers to profile in each pod, by name; init and sidecar
                          containers too. Left out: all of them. From 1 to 64 names.'
                        type: array
                        items:
                          type: string
                          maxLength: 63
                          x-kubernetes-validations:
                          - message: must be a container's name of at most 63 lower-case letters, digits
                              and '-', with a letter or digit at each end, such as server
                            rule: self.matches('^[a-z0-9]([-a-z0-9]*[a-z0-9])?$')
                        maxItems: 64
                        x-kubernetes-validations:
                        - message: needs a container's name, such as [server]; for all, leave containers
                            out
                          rule: size(self) > 0
                      all:
                        description: Profile every pod, but no other process of the node. Cannot be combined
                          with the other fields. Default false.
                        type: boolean
                        default: false
                    x-kubernetes-preserve-unknown-fields: true
                    x-kubernetes-validations:
                    - message: 'needs namespaces, namespaceSelector, selector or containers, such as {namespaces:
                        [shop], selector: {matchLabels: {app: checkout}}}, or else all: true'
                      rule: self.all || (has(self.namespaces) || has(self.namespaceSelector) || has(self.selector)
                        || has(self.containers))
                    - message: 'all: true already covers every pod; remove either it or the fields beside
                        it'
                      rule: '!self.all || !(has(self.namespaces) || has(self.namespaceSelector) || has(self.selector)
                        || has(self.containers))'
                  cgroups:
                    description: Cgroup v2 paths as /proc/PID/cgroup shows them, such as /system.slice/containerd.service,
                      descendants included. One that does not exist is picked up when it appears. A /sys/fs/cgroup
                      or /sys/fs/cgroup/unified prefix is ignored. At most 1000 paths, each at most 32
                      levels deep.
                    type: array
                    items:
                      type: string
                      maxLength: 1024
                      x-kubernetes-validations:
                      - message: must not be empty; write a cgroup path such as /system.slice
                        rule: self != ''
                      - message: must be at most 1024 characters long
                        rule: self.startsWith('/') || size(self) < 1024
                      - message: must be one line of text, with no control characters
                        rule: '!self.matches(''[[:cntrl:]]'')'
                      - message: must have no '*' in it; name the parent, which includes its descendants
                        rule: '!self.contains(''*'')'
                      - message: must not start with '0::'; write only the path that follows it
                        rule: '!self.startsWith(''0::'')'
                      - message: must have no '.' or '..' in it; write it in full, such as /system.slice
                        rule: '!self.matches(''(^|/)[.][.]?(/|$)'')'
                      - message: must be at most 32 levels deep; name an ancestor
                        rule: self.matches('^/*(sys/+fs/+cgroup/+(unified/+)?)*([^/]+/*){0,32}$')
                    maxItems: 1000
                  pids:
                    description: Process IDs as the node sees them; needs nodeNames. Covers all threads
                      and follows exec, but not forked children or a reused PID. A PID that does not exist
                      when the policy first reaches the node is never picked up. At most 1000.
                    type: array
                    items:
                      type: integer
                      anyOf:
                      - enum:
                        - a whole number from 1 to 4194304, such as 4242
                      - not:
                          not:
                            maxLength: 0
                            multipleOf: 1
                      x-kubernetes-validations:
                      - message: must be a whole number from 1 to 4194304, such as 4242
                        rule: self >= 1 && self <= 4194304
                    maxItems: 1000
                  all:
                    description: Profile everything under the agent's --cgroup-root, which is the whole
                      node by default. Cannot be combined with pods, cgroups or pids. Default false.
                    type: boolean
                    default: false
                  exclude:
                    description: What is never sampled. Wins over the rest of target.
                    type: object
                    anyOf:
                    - enum:
                      - 'no unknown field: the fields here are namespaces, cgroups'
                    - not:
                        not:
                          anyOf:
                          - maxProperties: 0
                          - maxProperties: 1
                            required:
                            - namespaces
                          - maxProperties: 1
                            required:
                            - cgroups
                          - maxProperties: 2
                            required:
                            - namespaces
                            - cgroups
                    properties:
                      namespaces:
                        description: Namespaces whose pods are never sampled. With any, a new pod is not
                          sampled until the agent knows its namespace. From 1 to 1000 names.
                        type: array
                        items:
                          type: string
                          maxLength: 63
                          x-kubernetes-validations:
                          - message: must be a namespace's name of at most 63 lower-case letters, digits
                              and '-', with a letter or digit at each end, such as shop
                            rule: self.matches('^[a-z0-9]([-a-z0-9]*[a-z0-9])?$')
                        maxItems: 1000
                        x-kubernetes-validations:
                        - message: needs a namespace's name, such as [shop]; or leave namespaces out
                          rule: size(self) > 0
                      cgroups:
                        description: Cgroup v2 paths that are never sampled, descendants included. Written
                          like target.cgroups.
                        type: array
                        items:
                          type: string
                          maxLength: 1024
                          x-kubernetes-validations:
                          - message: must not be empty; write a cgroup path such as /system.slice
                            rule: self != ''
                          - message: must be at most 1024 characters long
                            rule: self.startsWith('/') || size(self) < 1024
                          - message: must be one line of text, with no control characters
                            rule: '!self.matches(''[[:cntrl:]]'')'
                          - message: must have no '*' in it; name the parent, which includes its descendants
                            rule: '!self.contains(''*'')'
                          - message: must not start with '0::'; write only the path that follows it
                            rule: '!self.startsWith(''0::'')'
                          - message: must have no '.' or '..' in it; write it in full, such as /system.slice
                            rule: '!self.matches(''(^|/)[.][.]?(/|$)'')'
                          - message: must be at most 32 levels deep; name an ancestor
                            rule: self.matches('^/*(sys/+fs/+cgroup/+(unified/+)?)*([^/]+/*){0,32}$')
                        maxItems: 1000
                    x-kubernetes-preserve-unknown-fields: true
                    x-kubernetes-validations:
                    - message: 'needs cgroups or namespaces, such as {namespaces: [vault]}; or leave exclude
                        out'
                      rule: has(self.cgroups) || has(self.namespaces)
                x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-validations:
                - message: 'needs cgroups or pids, such as {cgroups: [/system.slice]}; or pods, such as
                    {pods: {namespaces: [shop]}}; or else all: true'
                  rule: self.all || (has(self.cgroups) && size(self.cgroups) > 0) || (has(self.pids) &&
                    size(self.pids) > 0) || has(self.pods)
                - message: 'all: true already covers pods, cgroups and pids; remove either it or them'
                  rule: '!self.all || !((has(self.cgroups) && size(self.cgroups) > 0) || (has(self.pids)
                    && size(self.pids) > 0) || has(self.pods))'
              profiles:
                description: The kinds of profile to take. OnCPU samples the stacks of running threads.
                  OffCPU records where threads block or wait for a CPU, and for how long. Default [OnCPU].
                type: array
                items:
                  type: string
                  enum:
                  - OnCPU
                  - OffCPU
                maxItems: 8
                x-kubernetes-validations:
                - message: needs a kind of profile, such as [OnCPU]; or leave profiles out
                  rule: size(self) > 0
              sampling:
                description: How often and how deep to sample.
                type: object
                properties:
                  frequencyHz:
                    description: Samples per second of CPU time, from 1 to 10000. The tax grows with it.
                      A prime such as 19, 97 or 997 keeps out of step with periodic work. Default 19.
                    type: integer
                    anyOf:
                    - enum:
                      - a whole number from 1 to 10000, such as 19
                    - not:
                        not:
                          maxLength: 0
                          multipleOf: 1
                    x-kubernetes-validations:
                    - message: must be a whole number from 1 to 10000, such as 19
                      rule: self >= 1 && self <= 10000
                    default: 19
                  stackDepth:
                    description: User frames kept, counted from the leaf, from 1 to 512. A deeper stack
                      is counted as truncated and gets a [truncated] root frame. A stack costs only the
                      frames that it has. Default 512.
                    type: integer
                    anyOf:
                    - enum:
                      - a whole number from 1 to 512, such as 64
                    - not:
                        not:
                          maxLength: 0
                          multipleOf: 1
                    x-kubernetes-validations:
                    - message: must be a whole number from 1 to 512, such as 64
                      rule: self >= 1 && self <= 512
                    default: 512
                  unwind:
                    description: How user stacks are read. FramePointer follows frame pointers, and costs
                      least. Dwarf uses each binary's unwind tables, and so also reads code built without
                      frame pointers. Auto chooses between them. Default Auto.
                    type: string
                    enum:
                    - Auto
                    - FramePointer
                    - Dwarf
                    default: Auto
                  kernelStacks:
                    description: Record the kernel's frames too, when a tick finds the target in the kernel.
                      Default true.
                    type: boolean
                    default: true
                default: {}
              offCPU:
                description: Settings for the OffCPU profile only.
                type: object
                properties:
                  minBlock:
                    description: The shortest stay off the CPU that is recorded, from 1us to 1m. Shorter
                      ones are counted as short, and cost nearly as much. Default 1ms.
                    type: string
                    anyOf:
                    - enum:
                      - a duration from 1us to 1m, written with its unit (us, ms, s or m), such as 1ms
                    - not:
                        not:
                          maximum: 0
                          minimum: 1
                    maxLength: 64
                    x-kubernetes-validations:
                    - message: must be a duration from 1us to 1m, written with its unit (us, ms, s or
                        m), such as 1ms
                      rule: self.matches('^([0-9]{1,9}([.][0-9]{1,3})?(us|ms|s|m|h)){1,4}$') && duration(self)
                        >= duration('1us') && duration(self) <= duration('1m')
                    default: 1ms
                default: {}
              collection:
                description: How samples get from the kernel into profiles.
                type: object
                properties:
                  mode:
                    description: Aggregate counts equal stacks in the kernel, and costs least. Stream
                      sends every sample to the agent with its time and thread. Default Aggregate.
                    type: string
                    enum:
                    - Aggregate
                    - Stream
                    default: Aggregate
                  interval:
                    description: How often the agent reads the counts and writes a profile, from 1s to
                      5m. The tax and the drop rate cover the last six intervals. Default 10s.
                    type: string
                    anyOf:
                    - enum:
                      - a duration from 1s to 5m, written with its unit (s, m or h), such as 10s
                    - not:
                        not:
                          maximum: 0
                          minimum: 1
                    maxLength: 64
                    x-kubernetes-validations:
                    - message: must be a duration from 1s to 5m, written with its unit (s, m or h), such
                        as 10s
                      rule: self.matches('^([0-9]{1,9}([.][0-9]{1,3})?(us|ms|s|m|h)){1,4}$') && duration(self)
                        >= duration('1s') && duration(self) <= duration('5m')
                    default: 10s
                  maxStacks:
                    description: Distinct stacks held on a node between two reads, from 1 to 1048576.
                      Samples of further stacks are counted as dropped. A quota, not an allocation. Aggregate
                      mode only. Default 16384.
                    type: integer
                    anyOf:
                    - enum:
                      - a whole number from 1 to 1048576, such as 16384
                    - not:
                        not:
                          maxLength: 0
                          multipleOf: 1
                    x-kubernetes-validations:
                    - message: must be a whole number from 1 to 1048576, such as 16384
                      rule: self >= 1 && self <= 1048576
                    default: 16384
                  bufferPages:
                    description: 'Memory pages in each CPU''s buffer of samples: a power of two from 1
                      to 4096. Samples that find it full are counted as dropped. Stream mode only. Default
                      64.'
                    type: integer
                    anyOf:
                    - enum:
                      - a power of two from 1 to 4096, such as 64
                    - not:
                        not:
                          maxLength: 0
                          multipleOf: 1
                    x-kubernetes-validations:
                    - message: must be a power of two from 1 to 4096, such as 64
                      rule: self in [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096]
                    default: 64
                  autoGrow:
                    description: When maxStacks or the buffer is filling, read early and grow it, within
                      the agent's --max-map-memory. Default true.
                    type: boolean
                    default: true
                default: {}
              budget:
                description: What the policy may cost and lose on each node, and what a breach leads to.
                type: object
                properties:
                  maxCPUTax:
                    description: The share of a node's CPU capacity that this policy may cost, above 0%
                      and up to 100%. Past it on any node, OverBudget turns True. Default 1%.
                    type: string
                    anyOf:
                    - enum:
                      - a percentage above 0% and up to 100%, written with its sign, such as 1%
                    - not:
                        not:
                          maximum: 0
                          minimum: 1
                    maxLength: 64
                    x-kubernetes-validations:
                    - message: must be a percentage above 0% and up to 100%, written with its sign, such
                        as 1%
                      rule: self.matches('^[0-9]{1,9}([.][0-9]{1,12})?%$') && double(self.replace('%',
                        '')) <= 100.0 && double(self.replace('%', '')) > 0.0
                    default: 1%
                  maxTargetSlowdown:
                    description: The share of the targets' own CPU time that sampling may take from their
                      threads, above 0% and up to 100%. It guards a small target on a large node. Past
                      it on any node, OverBudget turns True. Default 5%.
                    type: string
                    anyOf:
                    - enum:
                      - a percentage above 0% and up to 100%, written with its sign, such as 1%
                    - not:
                        not:
                          maximum: 0
                          minimum: 1
                    maxLength: 64
                    x-kubernetes-validations:
                    - message: must be a percentage above 0% and up to 100%, written with its sign, such
                        as 1%
                      rule: self.matches('^[0-9]{1,9}([.][0-9]{1,12})?%$') && double(self.replace('%',
                        '')) <= 100.0 && double(self.replace('%', '')) > 0.0
                    default: 5%
                  maxDropRate:
                    description: The share of the target's samples that may be dropped, from 0% to 100%.
                      Past it on any node, SamplesDropped turns True. Default 0%.
                    type: string
                    anyOf:
                    - enum:
                      - a percentage from 0% to 100%, written with its sign, such as 1%
                    - not:
                        not:
                          maximum: 0
                          minimum: 1
                    maxLength: 64
                    x-kubernetes-validations:
                    - message: must be a percentage from 0% to 100%, written with its sign, such as 1%
                      rule: self.matches('^[0-9]{1,9}([.][0-9]{1,12})?%$') && double(self.replace('%',
                        '')) <= 100.0
                    default: 0%
                  action:
                    description: What a node does past maxCPUTax or maxTargetSlowdown. Flag samples on.
                      Throttle lowers the rate until it fits, and raises it again when there is room;
                      for OffCPU it records one block in N. Suspend stops the policy on that node until
                      the spec changes. Drops are only ever flagged. Default Flag.
                    type: string
                    enum:
                    - Flag
                    - Throttle
                    - Suspend
                    default: Flag
                default: {}
              priority:
                description: When a node's policies together cost more than the agent's --max-node-tax,
                  the lowest priority is throttled first, whatever its budget.action. From -1000 to 1000.
                  Default 0.
                type: integer
                anyOf:
                - enum:
                  - a whole number from -1000 to 1000, such as 100
                - not:
                    not:
                      maxLength: 0
                      multipleOf: 1
                x-kubernetes-validations:
                - message: must be a whole number from -1000 to 1000, such as 100
                  rule: self >= -1000 && self <= 1000
                default: 0
              export:
                description: Send its profiles to the destinations that the chart sets, if it sets any.
                  With false they stay on the nodes. Default true.
                type: boolean
                default: true
              suspend:
                description: Stop sampling, but keep the policy. Default false.
                type: boolean
                default: false
              duration:
                description: 'Stop sampling after this long, from 1s to 8760h, such as 15m. Counts from
                  when this generation was first seen, so an edit starts it again. Left out: no end.'
                type: string
                anyOf:
                - enum:
                  - a duration from 1s to 8760h, written with its unit (s, m or h), such as 15m
                - not:
                    not:
                      maximum: 0
                      minimum: 1
                maxLength: 64
                x-kubernetes-validations:
                - message: must be a duration from 1s to 8760h, written with its unit (s, m or h), such
                    as 15m
                  rule: self.matches('^([0-9]{1,9}([.][0-9]{1,3})?(us|ms|s|m|h)){1,4}$') && duration(self)
                    >= duration('1s') && duration(self) <= duration('8760h')
            required:
            - target
            x-kubernetes-validations:
            - message: 'target.pids needs nodeNames in a cluster, such as nodeNames: [worker-1], because
                a PID is a different process on each node'
              rule: '!has(self.target.pids) || size(self.target.pids) == 0 || has(self.nodeNames)'
          status:
            description: What the policy costs and loses. Written by the operator.
            type: object
            properties:
              observedGeneration:
                description: The generation that this status is about; -1 before the first.
                type: integer
                default: -1
              conditions:
                description: The verdicts across all nodes.
                type: array
                items:
                  type: object
                  properties:
                    type:
                      description: What is judged, such as Ready, OverBudget or SamplesDropped.
                      type: string
                    status:
                      description: 'The verdict: True, False, or Unknown without a recent measurement.'
                      type: string
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                    reason:
                      description: The cause, as one CamelCase word.
                      type: string
                    message:
                      description: The figures behind the verdict, and what to do about it.
                      type: string
                    observedGeneration:
                      description: The generation of the spec that was judged.
                      type: integer
                    lastTransitionTime:
                      description: When the status last changed.
                      type: string
                      format: date-time
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - observedGeneration
                  - lastTransitionTime
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              measuredAt:
                description: When the figures were last judged. Older than ten minutes, they are unknown.
                type: string
                format: date-time
              expiresAt:
                description: When spec.duration runs out.
                type: string
                format: date-time
              lastBreach:
                description: The latest breach of a budget on any node. Kept after it is over, and across
                  edits.
                type: object
                properties:
                  time:
                    description: When an interval ended over the budget.
                    type: string
                    format: date-time
                  node:
                    description: The node's name.
                    type: string
                  reason:
                    description: 'The budget: CPUTax, TargetSlowdown or DropRate.'
                    type: string
                  message:
                    description: The figure, the rate and the budget at the time.
                    type: string
                required:
                - time
                - node
                - reason
                - message
              summary:
                description: Counts and worst figures.
                type: object
                properties:
                  matchedNodes:
                    description: Selected nodes that should run an agent.
                    type: integer
                  profilingNodes:
                    description: Matched nodes that are sampling.
                    type: integer
                  frequencyHz:
                    description: The lowest rate in force on any node, after throttling; 0 where a budget
                      has suspended it.
                    type: integer
                  unmeasuredNodes:
                    description: Nodes without a recent measurement.
                    type: integer
                  overBudgetNodes:
                    description: Nodes over budget.maxCPUTax or budget.maxTargetSlowdown.
                    type: integer
                  throttledNodes:
                    description: Nodes that run below the spec, or not at all, to hold a budget.
                    type: integer
                  droppingNodes:
                    description: Nodes over budget.maxDropRate.
                    type: integer
                  targets:
                    description: Pods, cgroups and processes found, on all nodes.
                    type: integer
                  worstCPUTax:
                    description: The highest tax on any node.
                    type: string
                  worstDropRate:
                    description: The highest drop rate on any node.
                    type: string
              nodes:
                description: The worst 20 nodes. Every node is in its ProfilingNode.
                type: array
                items:
                  type: object
                  properties:
                    frequencyHz:
                      description: The sampling rate in force, after any throttling.
                      type: integer
                    stackDepth:
                      description: The stack depth in force.
                      type: integer
                    targets:
                      description: The target's pods, cgroups and processes that exist.
                      type: integer
                    cpuTax:
                      description: What the policy costs, as a share of the node's CPU capacity.
                      type: string
                    targetSlowdown:
                      description: What sampling takes from the targets' threads, as a share of their
                        CPU time.
                      type: string
                    microcores:
                      description: The parts of the tax, in millionths of a CPU.
                      type: object
                      properties:
                        interrupt:
                          description: 'Timer interrupts: ticks times the calibrated cost of one.'
                          type: integer
                        bpf:
                          description: Time that the BPF programs measured of themselves.
                          type: integer
                        agent:
                          description: CPU time of the agent and its children.
                          type: integer
                        preparation:
                          description: The part of agent that is work done once, spread out.
                          type: integer
                      required:
                      - interrupt
                      - bpf
                      - agent
                      - preparation
                    dropRate:
                      description: dropped / (recorded + dropped).
                      type: string
                    samples:
                      description: What became of every tick in the last six intervals.
                      type: object
                      properties:
                        ticks:
                          description: 'Timer ticks on busy CPUs: filtered + recorded + dropped.'
                          type: integer
                        filtered:
                          description: Ticks that fell on something other than the target.
                          type: integer
                        recorded:
                          description: Samples that are in the profile.
                          type: integer
                        truncated:
                          description: Recorded samples that were cut at stackDepth.
                          type: integer
                        incomplete:
                          description: Recorded samples whose unwinding stopped early.
                          type: integer
                        dropped:
                          description: Samples that were lost, by cause.
                          type: object
                          properties:
                            mapFull:
                              description: maxStacks was reached, or the map was full.
                              type: integer
                            bufferFull:
                              description: A buffer for stacks or samples was full.
                              type: integer
                            missed:
                              description: The kernel withheld the tick, or left it unfinished.
                              type: integer
                            unwritten:
                              description: The node's disk refused their profile.
                              type: integer
                      required:
                      - ticks
                      - filtered
                      - recorded
                      - truncated
                      - incomplete
                      - dropped
                    offCPU:
                      description: Likewise for every block, with OffCPU.
                      type: object
                      properties:
                        oneIn:
                          description: 'One block in this many is looked at: 1, unless throttled.'
                          type: integer
                        blocks:
                          description: 'Times a thread left a CPU: filtered + short + thinned + recorded
                            + dropped.'
                          type: integer
                        filtered:
                          description: Blocks of something other than the target.
                          type: integer
                        short:
                          description: Blocks that ended before offCPU.minBlock.
                          type: integer
                        thinned:
                          description: Blocks that throttling passed over. Weights make up for them.
                          type: integer
                        recorded:
                          description: Blocks that are in the profile.
                          type: integer
                        dropped:
                          description: Blocks that were lost, by cause.
                          type: object
                          properties:
                            mapFull:
                              description: maxStacks was reached, or the map was full.
                              type: integer
                            bufferFull:
                              description: A buffer for stacks or samples was full.
                              type: integer
                            missed:
                              description: The kernel withheld the tick, or left it unfinished.
                              type: integer
                            unwritten:
                              description: The node's disk refused their profile.
                              type: integer
                      required:
                      - oneIn
                      - blocks
                      - filtered
                      - short
                      - thinned
                      - recorded
                      - dropped
                    quality:
                      description: How whole and well named the stacks of those intervals are.
                      type: object
                      properties:
                        complete:
                          description: The share of stacks that reach their thread's entry point.
                          type: string
                        named:
                          description: The share of frames that have a name.
                          type: string
                        stopped:
                          description: Incomplete samples, by why their unwinding stopped.
                          type: object
                          additionalProperties:
                            type: integer
                        culprits:
                          description: The binaries most to blame.
                          type: array
                          items:
                            type: object
                            properties:
                              binary:
                                description: Its path in the container; for JIT code, the process's name.
                                type: string
                              reason:
                                description: What it lacks, as one CamelCase word.
                                type: string
                              share:
                                description: The share of samples that it cuts short or leaves unnamed.
                                type: string
                              message:
                                description: The cause and its remedy.
                                type: string
                            required:
                            - binary
                            - reason
                            - share
                            - message
                      required:
                      - complete
                      - named
                    conditions:
                      description: The verdicts on this node.
                      type: array
                      items:
                        type: object
                        properties:
                          type:
                            description: What is judged, such as Ready, OverBudget or SamplesDropped.
                            type: string
                          status:
                            description: 'The verdict: True, False, or Unknown without a recent measurement.'
                            type: string
                            enum:
                            - 'True'
                            - 'False'
                            - Unknown
                          reason:
                            description: The cause, as one CamelCase word.
                            type: string
                          message:
                            description: The figures behind the verdict, and what to do about it.
                            type: string
                          observedGeneration:
                            description: The generation of the spec that was judged.
                            type: integer
                          lastTransitionTime:
                            description: When the status last changed.
                            type: string
                            format: date-time
                        required:
                        - type
                        - status
                        - reason
                        - message
                        - observedGeneration
                        - lastTransitionTime
                      x-kubernetes-list-map-keys:
                      - type
                      x-kubernetes-list-type: map
                    name:
                      description: The node's name.
                      type: string
                  required:
                  - name
            default:
              observedGeneration: -1
