# One on-demand GPU machine, and spot CPU workers from zero. From the checkout's root:
#   ray up deploy/aws.yaml
# Ray makes a security group that admits SSH and the cluster's own machines, and a role that lets the
# head use S3. Workers never touch the bucket. The head can neither start nor delete them until that
# role has aws-head-policy.json: docs/cloud.md has the command.
cluster_name: qfleet
auth_mode: token
max_workers: 8
upscaling_speed: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  # One zone, since weights and experience that cross zones are billed. It must offer both types.
  availability_zone: us-west-2a
  cache_stopped_nodes: false # terminate, so that no disk is left to pay for

auth:
  ssh_user: ubuntu

head_node_type: gpu
available_node_types:
  gpu:
    resources: {CPU: 16, GPU: 1}
    node_config:
      InstanceType: g6.4xlarge # one L4, 64 GiB
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-22.04/latest/ami-id
      InstanceInitiatedShutdownBehavior: terminate # release.sh's last resort
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 150, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true}
  cpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16}
    node_config:
      InstanceType: c6a.4xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk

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
  - sh ~/qfleet/deploy/setup-node.sh cuda boto3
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
