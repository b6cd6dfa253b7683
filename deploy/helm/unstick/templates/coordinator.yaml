{{- define "unstick.config" }}
{{- range .Values.coordinator.engines }}
[[engines]]
{{- range $key, $value := . }}
{{ $key }} = {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "unstick.coordinatorPod" }}
{{- include "unstick.podBasics" (list . 10001) }}
containers:
  - name: coordinator
    image: {{ quote .Values.image }}
    imagePullPolicy: {{ .Values.imagePullPolicy }}
    command: [unstick, coordinator]
    args:
      - --listen=unix:/run/unstick/sockets/sidecar.sock
      - --listen=0.0.0.0:7316
      - --http=0.0.0.0:7317
      - --state-dir=/var/lib/unstick/state
      - --config=/run/config/unstick.toml
      - --tls-cert=/run/secrets/unstick/tls.crt
      - --tls-key=/run/secrets/unstick/tls.key
      - --tokens-file=/run/secrets/unstick/tokens
      {{- include "unstick.flags" .Values.coordinator.settings | nindent 6 }}
    env:
      - {{ include "unstick.runtimeDir" . }}
      - {name: TMPDIR, value: /run/unstick}
    ports:
      - {name: grpc, containerPort: 7316}
      - {name: https, containerPort: 7317}
    startupProbe:
      httpGet: {path: /healthz, port: https, scheme: HTTPS}
      periodSeconds: 2
      timeoutSeconds: 5
      failureThreshold: 150
    readinessProbe:
      httpGet: {path: /healthz, port: https, scheme: HTTPS}
      timeoutSeconds: 5
    # Not over HTTP, where slow readers could get a sound coordinator killed.
    livenessProbe:
      exec: {command: [unstick, ping, --alive]}
      timeoutSeconds: 5
      failureThreshold: 6
    resources: {{ toJson .Values.coordinator.resources }}
    securityContext:
      readOnlyRootFilesystem: true
      {{- include "unstick.confined" . | nindent 6 }}
    volumeMounts:
      - {name: state, mountPath: /var/lib/unstick}
      - {name: unstick-sockets, mountPath: /run/unstick}
      - {name: unstick-config, mountPath: /run/config, readOnly: true}
      - {name: unstick-secrets, mountPath: /run/secrets/unstick, readOnly: true}
      {{- range .Values.coordinator.volumeMounts }}
      - {{ toJson . }}
      {{- end }}
volumes:
  - {name: unstick-sockets, emptyDir: {}}
  - name: unstick-config
    configMap: {name: {{ include "unstick.coordinator" . }}}
  - name: unstick-secrets
    projected:
      defaultMode: 288 # 0440
      sources:
        - secret:
            name: {{ quote .Values.secrets.tls }}
            items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]
        - secret:
            name: {{ quote .Values.secrets.tokens }}
            items: [{key: tokens, path: tokens}]
{{- end }}

{{- $name := include "unstick.coordinator" . }}
{{- $labels := include "unstick.selector" (list . "coordinator") }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
data:
  unstick.toml: {{ include "unstick.config" . | quote }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: grpc, port: 7316, targetPort: grpc}
    - {name: https, port: 7317, targetPort: https}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  # A ledger has one coordinator, and a StatefulSet ends the old pod before it starts the new.
  replicas: 1
  serviceName: {{ $name }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        checksum/config: {{ include "unstick.config" . | sha256sum | quote }}
    spec:
      {{- include "unstick.overlay" (list (include "unstick.coordinatorPod" .) .Values.coordinator.pod) | nindent 6 }}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.coordinator.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote .Values.coordinator.storage.size }}}
