# Qwen3-8B on two nodes of 8 GPUs, with CPU nodes that come and go. See docs/operations/deploy.md.
# Set the image, the run's name and the RDMA resource. It needs volumes.yaml, a Secret named counterturn-keys, and for a
# private image one named counterturn-registry.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: akinator
spec:
  entrypoint: >-
    counterturn train infopo-akinator-16gpu --out /runs/akinator
    metrics.host=0.0.0.0 metrics.port=9400 cluster.wait=900
  # Each retry gets a new cluster, where the same command resumes from the last checkpoint.
  backoffLimit: 10
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    # KubeRay makes the token, and gives it to every Ray container and to the submitter.
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      idleTimeoutSeconds: 300

    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # The head runs the driver, and no actor that reserves a core.
        num-gpus: "0"  # On a node with GPUs, a CUDA image may see them all unasked, and Ray would hand them out.
      template:
        metadata:
          labels: {counterturn/driver: akinator}
        spec:
          terminationGracePeriodSeconds: 1800
          imagePullSecrets: &pull
            - name: counterturn-registry
          securityContext: &user
            runAsNonRoot: true
            runAsUser: 10001
            fsGroup: 10001
            fsGroupChangePolicy: OnRootMismatch
          containers:
            - name: ray
              image: &image counterturn:latest
              # KubeRay takes a port named "metrics" for Ray's own.
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: counterturn, containerPort: 9400}
              env: &env
                - {name: HF_HOME, value: /cache}
                - {name: VLLM_CACHE_ROOT, value: /cache/vllm}  # What vLLM has compiled outlives the pod.
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                # Seconds from a stopped job's SIGTERM to its SIGKILL. Ray's default of 3 is too few to save in.
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "1800"}
              envFrom: &keys
                - secretRef: {name: counterturn-keys}
              # Kubernetes signals Ray, not the trainer. So tell the trainer first, and keep Ray up while it saves.
              lifecycle:
                preStop:
                  exec:
                    command:
                      - bash
                      - -c
                      - pid=$(pgrep -xo counterturn) || exit 0; kill "$pid"; tail --pid="$pid" -f /dev/null
              resources:
                requests: {cpu: "4", memory: 32Gi}
                limits: {cpu: "4", memory: 32Gi}
              volumeMounts: &mounts
                - {name: runs, mountPath: /runs}
                - {name: cache, mountPath: /cache}
          volumes: &volumes
            - name: runs
              persistentVolumeClaim: {claimName: counterturn-runs}
            - name: cache
              persistentVolumeClaim: {claimName: counterturn-cache}

    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2  # Raise it to let `counterturn scale` add replicas.
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 1800
            imagePullSecrets: *pull
            securityContext: *user
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray
                image: *image
                env: *env
                envFrom: *keys
                # When the whole cluster is deleted, the learner's ranks must outlive the save. The pod goes once they have.
                lifecycle:
                  preStop:
                    exec:
                      command:
                        - bash
                        - -c
                        - while pgrep -f '^ray::(LearnerActor|Replica)'; do sleep 1; done
                # Without RDMA, NCCL goes between nodes over TCP. It pins the memory that it sends from.
                securityContext:
                  capabilities: {add: [IPC_LOCK]}
                resources:
                  requests: &node {cpu: "48", memory: 512Gi, nvidia.com/gpu: 8, rdma/rdma_shared_device_a: 1}
                  limits: *node
                volumeMounts: *mounts
            volumes: *volumes

      - groupName: cpu
        replicas: 2
        minReplicas: 1
        maxReplicas: 8
        rayStartParams: {num-gpus: "0"}
        template:
          spec:
            imagePullSecrets: *pull
            securityContext: *user
            containers:
              - name: ray
                image: *image
                env: *env
                envFrom: *keys
                resources:
                  requests: {cpu: "8", memory: 32Gi}
                  limits: {cpu: "8", memory: 32Gi}
                volumeMounts: *mounts
            volumes: *volumes

  # KubeRay's own submitter has the head's image without its pull secret. KubeRay adds the command and the token.
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      imagePullSecrets: *pull
      securityContext: *user
      containers:
        - name: submitter
          image: *image
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {cpu: "1", memory: 1Gi}
---
# Prometheus scrapes akinator-metrics.NAMESPACE.svc:9400. The head's own Service gets a new name at each retry.
apiVersion: v1
kind: Service
metadata:
  name: akinator-metrics
spec:
  selector: {counterturn/driver: akinator}
  ports:
    - {name: counterturn, port: 9400}
