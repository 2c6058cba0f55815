apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "redshard.name" . }}
  labels: {{- include "redshard.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{- toYaml .Values.rollingUpdate | nindent 6 }}
  selector:
    matchLabels: {{- include "redshard.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "redshard.labels" . | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.unlistSeconds .Values.drainSeconds 15 }}
      imagePullSecrets: {{- toYaml .Values.imagePullSecrets | nindent 8 }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      {{- $startsAsRoot := and .Values.gpus (not .Values.deviceGroups) }}
      securityContext:
        seccompProfile:
          type: RuntimeDefault
        {{- if not $startsAsRoot }}
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        supplementalGroups: {{- toYaml .Values.deviceGroups | nindent 10 }}
        {{- end }}
      containers:
        - name: redshard
          image: {{ .Values.image | quote }}
          args:
            - {{ .Values.model | quote }}
            - --json-output
            - --shutdown-timeout={{ .Values.drainSeconds }}
            {{- $groups := mul .Values.dataParallel .Values.pipelineParallel }}
            {{- if mod .Values.gpus $groups }}
            {{- fail "gpus must be a multiple of dataParallel times pipelineParallel" }}
            {{- end }}
            {{- if gt (max .Values.gpus $groups) 1 }}
            - --tensor-parallel-size={{ max 1 (div .Values.gpus $groups) }}
            - --pipeline-parallel-size={{ .Values.pipelineParallel }}
            - --data-parallel-size={{ .Values.dataParallel }}
            {{- end }}
            {{- range .Values.args }}
            - {{ kindIs "string" . | ternary . (toJson .) | quote }}
            {{- end }}
          env:
            - name: HF_HOME
              value: /data
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with .Values.secretName }}
          envFrom:
            - secretRef:
                name: {{ . | quote }}
          {{- end }}
          ports:
            - name: http
              containerPort: 8000
          {{- $gpus := dict "limits" (dict "amd.com/gpu" .Values.gpus) }}
          resources: {{- toYaml (merge (deepCopy .Values.resources) (empty .Values.gpus | ternary dict $gpus)) | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              {{- if $startsAsRoot }}
              add: [CHOWN, DAC_OVERRIDE, SETGID, SETUID]
              {{- end }}
          # During the first load a probe gets no answer and times out, which counts as one failure.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: {{ div (add .Values.startupSeconds 9) 10 }}
          # While the engine restarts, the pod is alive but not ready.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # SIGTERM closes the port at once, so it must wait until no new connection is sent here.
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ .Values.unlistSeconds | quote }}]
          volumeMounts:
            - name: data
              mountPath: /data
            - name: shm
              mountPath: /dev/shm
      volumes:
        - name: data
          {{- if .Values.dataClaim }}
          persistentVolumeClaim:
            claimName: {{ .Values.dataClaim | quote }}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: shm
          emptyDir:
            medium: Memory
            sizeLimit: {{ .Values.sharedMemory }}
