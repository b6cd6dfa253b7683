{{- if .Values.networkPolicy.enabled }}
{{- $coordinator := include "unstick.selector" (list . "coordinator") }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "unstick.coordinator" . }}
  labels: {{- $coordinator | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- $coordinator | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 7316}]
      from:
        - podSelector:
            matchLabels: {{- include "unstick.member" . | nindent 14 }}
        {{- range .Values.networkPolicy.clients }}
        - {{ toJson . }}
        {{- end }}
    {{- /* A rule with an empty `from` would admit everyone. */}}
    {{- with .Values.networkPolicy.monitoring }}
    - ports: [{port: 7317}]
      from: {{ toJson . }}
    {{- end }}
---
# NCCL and Gloo pick their own ports and check nobody, so only members may reach a member. The
# coordinator may too, to drive engines.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-members
  labels: {{- include "unstick.selector" (list . "members") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "unstick.member" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "unstick.member" . | nindent 14 }}
        - podSelector:
            matchLabels: {{- $coordinator | nindent 14 }}
{{- range $name, $spec := .Values.workloads }}
{{- with $spec.ingress }}
{{- $labels := include "unstick.selector" (list $ $name) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name }}-{{ $name }}-ingress
  labels: {{- $labels | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- $labels | nindent 6 }}
  policyTypes: [Ingress]
  ingress: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}
