{{/*
Each takes a dict of: root, name, spec (the workload's values), and for a pod with GPUs either
inside or claim, after sidecars.gpuSharing.
*/}}

{{- define "unstick.hostArgs" -}}
- --join={{ include "unstick.coordinator" .root }}:7316
- --devices={{ ternary "all" "cpu" (or .inside .claim) }}
- --tls-ca=/run/secrets/unstick/ca.crt
- --token-file=/run/secrets/unstick/member.token
{{- include "unstick.flags" .root.Values.sidecars.settings }}
{{- end }}

{{- define "unstick.sharedMounts" -}}
- {name: unstick-sockets, mountPath: /run/unstick}
- {name: unstick-shm, mountPath: /dev/shm}
{{- end }}

{{/*
Your container starts once these have joined. They have no readiness probe: it would take an
engine out of service whenever the coordinator is away.
*/}}
{{- define "unstick.sidecarContainer" -}}
name: unstick
image: {{ quote .root.Values.image }}
imagePullPolicy: {{ .root.Values.imagePullPolicy }}
restartPolicy: Always
# It prints its addresses once all its sidecars have joined.
command: [sh, -c, 'exec unstick host "$@" >/run/unstick/listening', unstick]
args: {{- include "unstick.hostArgs" . | nindent 2 }}
env: [{{ include "unstick.runtimeDir" . }}]
startupProbe:
  exec: {command: [sh, -c, 'test -s /run/unstick/listening && unstick status']}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 150
livenessProbe:
  exec: {command: [unstick, ping, --alive]}
  timeoutSeconds: 5
  failureThreshold: 6
{{- if .claim }}
resources: {claims: [{name: gpus}]}
{{- end }}
securityContext:
  readOnlyRootFilesystem: true
  {{- include "unstick.confined" . | nindent 2 }}
volumeMounts:
  {{- include "unstick.sharedMounts" . | nindent 2 }}
  - {name: unstick-secrets, mountPath: /run/secrets/unstick, readOnly: true}
{{- end }}

{{- define "unstick.workloadContainer" -}}
name: {{ quote .name }}
env:
  - {{ include "unstick.runtimeDir" . }}
  # Without it, `attach` would start sidecars of its own.
  - {name: UNSTICK_ADDRESS, value: "unix:/run/unstick/sockets/sidecar.sock"}
  # PyTorch needs a name for a uid that the image does not know.
  - {name: USER, value: unstick}
securityContext: {{- include "unstick.confined" . | nindent 2 }}
{{- if .inside }}
resources:
  limits: { {{ quote .root.Values.sidecars.resourceName }}: {{ int .spec.gpus }} }
{{- else if .claim }}
resources: {claims: [{name: gpus}]}
{{- end }}
volumeMounts:
  {{- include "unstick.sharedMounts" . | nindent 2 }}
  {{- if .inside }}
  - {name: unstick-secrets, mountPath: /run/secrets/unstick, readOnly: true}
  - {name: unstick-launcher, mountPath: /run/unstick-launcher, readOnly: true}
  {{- end }}
{{- end }}

{{- define "unstick.workloadPod" -}}
{{- $values := .root.Values }}
{{- $container := include "unstick.overlay" (list (include "unstick.workloadContainer" .) .spec.container) | fromYaml }}
{{- if .inside }}
{{- $theirs := required (printf "workloads.%s.container needs a command, since its sidecars start before it in the same container" .name) $container.command }}
{{- $launcher := list "sh" "/run/unstick-launcher/with-sidecars" }}
{{- $_ := set $container "command" (concat $launcher (include "unstick.hostArgs" . | fromYamlArray) (list "--") $theirs) }}
{{- end }}
{{- include "unstick.podBasics" (list .root (dig "uid" 10001 .spec)) }}
{{- if eq .spec.kind "Job" }}
restartPolicy: OnFailure
subdomain: {{ .root.Release.Name }}-{{ .name }}
{{- end }}
{{- if .claim }}
resourceClaims:
  - {name: gpus, resourceClaimTemplateName: {{ .root.Release.Name }}-{{ .name }}}
{{- end }}
{{- if not .inside }}
initContainers:
  - {{ include "unstick.overlay" (list (include "unstick.sidecarContainer" .) (pick $values.sidecars "env" "resources" "volumeMounts")) | nindent 4 }}
{{- end }}
containers: [{{ toJson $container }}]
volumes:
  - {name: unstick-sockets, emptyDir: {}}
  # NCCL passes data through /dev/shm between GPUs that have no direct path.
  - {name: unstick-shm, emptyDir: {medium: Memory}}
  - name: unstick-secrets
    projected:
      defaultMode: 288 # 0440
      sources:
        - secret:
            name: {{ quote $values.secrets.tls }}
            items: [{key: ca.crt, path: ca.crt}]
        - secret:
            name: {{ quote $values.secrets.tokens }}
            items: [{key: member.token, path: member.token}]
  {{- if .inside }}
  - name: unstick-launcher
    configMap: {name: {{ .root.Release.Name }}-launcher}
  {{- end }}
{{- end }}
