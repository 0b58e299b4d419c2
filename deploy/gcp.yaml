# One on-demand GPU machine, and spot CPU workers from zero. Set project_id, make the network that
# docs/cloud.md describes, and from the checkout's root:
#   ray up deploy/gcp.yaml
# Ray gives the head a service account that can use Cloud Storage. Workers never touch the bucket.
cluster_name: qfleet
auth_mode: token
max_workers: 8
upscaling_speed: 8
idle_timeout_minutes: 5

provider:
  type: gcp
  project_id: your-project
  region: us-central1
  availability_zone: us-central1-a
  cache_stopped_nodes: false # delete, so that no disk is left to pay for

auth:
  ssh_user: ubuntu

head_node_type: gpu
available_node_types:
  gpu:
    resources: {CPU: 16, GPU: 1}
    node_config:
      machineType: g2-standard-16 # one L4, 64 GB
      scheduling: {onHostMaintenance: TERMINATE}
      metadata:
        items:
          - {key: install-nvidia-driver, value: "True"}
      # Not the default network, whose firewall admits more than SSH.
      networkInterfaces: &network
        - subnetwork: regions/us-central1/subnetworks/qfleet
          accessConfigs:
            - {name: External NAT, type: ONE_TO_ONE_NAT}
      disks: &disk
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 150
            diskType: zones/us-central1-a/diskTypes/pd-balanced
            # Google supports this family until August 2028.
            sourceImage: projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2204-nvidia-580
  cpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16}
    node_config:
      machineType: n2d-standard-16
      scheduling: {provisioningModel: SPOT, instanceTerminationAction: DELETE}
      networkInterfaces: *network
      disks: *disk

file_mounts:
  ~/qfleet/README.md: README.md
  ~/qfleet/pyproject.toml: pyproject.toml
  ~/qfleet/actors: actors
  ~/qfleet/core: core
  ~/qfleet/deploy: deploy
  ~/qfleet/learner: learner
  ~/qfleet/replay: replay
  ~/qfleet/service: service
rsync_exclude: ["**/__pycache__", "**/.env"]

setup_commands: []
head_setup_commands:
  - sh ~/qfleet/deploy/setup-node.sh cuda google-api-python-client cryptography
worker_setup_commands:
  - sh ~/qfleet/deploy/setup-node.sh cpu

# The dashboard and the Jobs API listen on loopback: `ray dashboard` reaches them through SSH.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1
    --object-store-memory=2000000000 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
    --object-store-memory=1000000000 --disable-usage-stats
