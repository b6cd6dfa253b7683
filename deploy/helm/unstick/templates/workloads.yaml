{{- $onGpus := list }}
{{- range $name, $spec := .Values.workloads }}
{{- if eq $name "coordinator" "unstick" }}
{{- fail (printf "a workload cannot be named %s" $name) }}
{{- end }}
{{- $gpus := gt (int $spec.gpus) 0 }}
{{- $onGpus = append $onGpus $gpus }}
{{- $claim := and $gpus (eq $.Values.sidecars.gpuSharing "claim") }}
{{- $workload := dict "root" $ "name" $name "spec" $spec "claim" $claim "inside" (and $gpus (not $claim)) }}
{{- $fullName := printf "%s-%s" $.Release.Name $name }}
{{- $labels := include "unstick.selector" (list $ $name) }}
{{- $replicas := int (dig "replicas" 1 $spec) }}
{{- if $claim }}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: {{ $fullName }}
  labels: {{- $labels | nindent 4 }}
spec:
  spec:
    devices:
      requests:
        - name: gpus
          exactly:
            deviceClassName: {{ quote $.Values.sidecars.deviceClassName }}
            count: {{ int $spec.gpus }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $fullName }}
  labels: {{- $labels | nindent 4 }}
spec:
  clusterIP: None
  # Ranks must find each other, and the coordinator an engine, before they are ready.
  publishNotReadyAddresses: true
  selector: {{- $labels | nindent 4 }}
---
apiVersion: {{ eq $spec.kind "Job" | ternary "batch/v1" "apps/v1" }}
kind: {{ $spec.kind }}
metadata:
  name: {{ $fullName }}
  labels: {{- $labels | nindent 4 }}
spec:
  {{- if eq $spec.kind "Job" }}
  completionMode: Indexed
  completions: {{ $replicas }}
  parallelism: {{ $replicas }}
  {{- else }}
  replicas: {{ $replicas }}
  podManagementPolicy: Parallel
  serviceName: {{ $fullName }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  {{- end }}
  template:
    metadata:
      labels:
        {{- $labels | nindent 8 }}
        {{- include "unstick.member" $ | nindent 8 }}
    spec:
      {{- include "unstick.overlay" (list (include "unstick.workloadPod" $workload) $spec.pod) | nindent 6 }}
{{- end }}

{{- if and (has true $onGpus) (has false $onGpus) }}
{{- fail "either all workloads have GPUs or none: sidecars on GPUs and on CPUs cannot link" }}
{{- end }}
{{- if and (has true $onGpus) (eq .Values.sidecars.gpuSharing "container") }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-launcher
  labels: {{- include "unstick.selector" (list . "launcher") | nindent 4 }}
data:
  with-sidecars: |
    {{- .Files.Get "with-sidecars" | nindent 4 }}
{{- end }}
