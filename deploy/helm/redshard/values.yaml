# No image is published: build the Dockerfile, push it, and name it here.
image: redshard:rocm
imagePullSecrets: []

model: Qwen/Qwen3-1.7B
# More flags, such as [--quantize, int8] or [--lora-modules, sql=ORG/ADAPTER].
# The probes need --port and TLS left alone.
args: []
env: []
# A Secret whose keys become variables: HF_TOKEN for gated models, and VLLM_API_KEY.
secretName: ""

replicas: 1
# The devices of a pod: an MI210 is one, and an MI250 is two. 0 serves on the CPU.
gpus: 1
# They are divided among this many copies of the model, and each copy's among this many stages.
# The devices of a stage share each layer.
dataParallel: 1
pipelineParallel: 1
# These suit one device. Raise them in proportion.
resources:
  requests:
    cpu: 4
    memory: 16Gi
sharedMemory: 16Gi

# A claim for models, compiled kernels and tuning, ReadWriteMany if replicas span nodes.
# Without one, each new pod downloads the model, and tunes for up to two minutes.
dataClaim: ""

# Pods start as root, to read which groups own the GPUs, and give it up before the server starts.
# Name those groups here (stat -c %g /dev/kfd on a node) and they never run as root.
deviceGroups: []

# The time allowed to download, load, compile and tune.
startupSeconds: 3600
# A stopping pod serves on until Services have dropped it, and then lets open requests finish.
unlistSeconds: 10
drainSeconds: 120

# An update needs no spare GPU. If there is one, maxUnavailable: 0 keeps every replica serving.
rollingUpdate:
  maxSurge: 1
  maxUnavailable: 1

service:
  type: ClusterIP
  port: 8000

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

# Needs KEDA, and a Prometheus that scrapes through the ServiceMonitor.
autoscaling:
  enabled: false
  prometheusUrl: ""
  minReplicas: 1
  maxReplicas: 4
  waitingPerReplica: 4
  # The queue empties as soon as there are enough replicas. This keeps them while they are busy.
  runningPerReplica: 32
  scaleDownSeconds: 600

nodeSelector: {}
tolerations:
  - key: amd.com/gpu
    operator: Exists
    effect: NoSchedule
