# Needs KubeRay 1.5.1 or newer, for authOptions. Every pod fits a node of 8 cores.
# Push both images to your registry, name them and your bucket below, then:
#   kubectl create serviceaccount qfleet    # and let it write to the bucket
#   kubectl apply -f deploy/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: qfleet-pong
spec:
  entrypoint: >-
    qfleet train apex env.id=ALE/Pong-v5 actors.count=30 metrics.host=0.0.0.0
    metrics.port=9464 --address=auto --out=s3://your-bucket/pong
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "120"
  backoffLimit: 5 # each retry gets a new cluster, and resumes from the bucket
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  submitterPodTemplate: # or KubeRay would pull the head's CUDA image for it
    spec:
      restartPolicy: Never
      securityContext: &unprivileged
        runAsNonRoot: true
      containers:
        - name: submitter
          image: &cpu-image your-registry/qfleet:0.1.0-cpu
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {cpu: "1", memory: 1Gi}
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
      resources: # it runs in the head's pod
        limits: {cpu: 500m, memory: 512Mi}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams:
        object-store-memory: "2000000000"
      template:
        metadata:
          labels: &head {qfleet-head: qfleet-pong}
        spec:
          serviceAccountName: qfleet
          restartPolicy: Never
          securityContext: *unprivileged
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: head
              image: your-registry/qfleet:0.1.0-cuda
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: qfleet, containerPort: 9464}
              resources:
                limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
    workerGroupSpecs:
      - groupName: actors
        replicas: 0
        minReplicas: 0
        maxReplicas: 16
        rayStartParams:
          object-store-memory: "1000000000"
        template:
          spec:
            restartPolicy: Never
            securityContext: *unprivileged
            affinity: # traffic between zones is billed
              podAffinity:
                preferredDuringSchedulingIgnoredDuringExecution:
                  - weight: 100
                    podAffinityTerm:
                      topologyKey: topology.kubernetes.io/zone
                      labelSelector: {matchLabels: *head}
            containers:
              - name: worker
                image: *cpu-image
                resources:
                  limits: {cpu: "7", memory: 12Gi}
