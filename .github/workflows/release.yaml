# A tag vX.Y.Z publishes REGISTRY/fleetprof:X.Y.Z and the chart REGISTRY/charts/fleetprof.
#
# The repository's variable REGISTRY is a host and a path, as in registry.example.com/platform.
# The secrets REGISTRY_USERNAME and REGISTRY_PASSWORD log in; without them, the workflow's token.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/kind.yaml

  publish:
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: read
      packages: write
    env:
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
    - uses: actions/checkout@v4
      with:
        persist-credentials: false
    - uses: azure/setup-helm@v4

    - name: Check the registry and the version
      run: |
        : "${REGISTRY:?set the repository variable REGISTRY}"
        version=${GITHUB_REF_NAME#v}
        for field in version appVersion; do
          if [ "$(yq ".$field" charts/fleetprof/Chart.yaml)" != "$version" ]; then
            echo "::error::$field in Chart.yaml is not $version"
            exit 1
          fi
        done
        echo "VERSION=$version" >> "$GITHUB_ENV"

    - name: Log in
      env:
        USERNAME: ${{ secrets.REGISTRY_USERNAME || github.actor }}
        PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
      run: |
        docker login "${REGISTRY%%/*}" --username "$USERNAME" --password-stdin <<< "$PASSWORD"
        helm registry login "${REGISTRY%%/*}" --username "$USERNAME" --password-stdin <<< "$PASSWORD"

    - name: Publish the image
      run: |
        docker build --file Containerfile --tag "$REGISTRY/fleetprof:$VERSION" .
        docker push "$REGISTRY/fleetprof:$VERSION"

    - name: Publish the chart, with that image as its default
      run: |
        yq --inplace '.image.repository = strenv(REGISTRY) + "/fleetprof"' charts/fleetprof/values.yaml
        helm package charts/fleetprof
        helm push "fleetprof-$VERSION.tgz" "oci://$REGISTRY/charts"
