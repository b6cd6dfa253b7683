{{- define "unstick.coordinator" -}}
{{ .Release.Name }}-coordinator
{{- end }}

{{/* Takes the root and a component's name. */}}
{{- define "unstick.selector" -}}
app.kubernetes.io/name: unstick
app.kubernetes.io/instance: {{ (index . 0).Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 | quote }}
{{- end }}

{{/* The label of the pods that are inside the network policy's fence. */}}
{{- define "unstick.member" -}}
unstick/member-of: {{ .Release.Name | quote }}
{{- end }}

{{/* Settings as items of `args`. JSON keeps a large number from turning into 1e+06. */}}
{{- define "unstick.flags" -}}
{{- range $flag, $value := . }}
{{- if has $flag (list "listen" "http" "join" "devices" "state-dir" "config" "insecure" "exit-with" "tls-cert" "tls-key" "tls-ca" "tokens-file" "token-file") }}
{{- fail (printf "settings cannot have %s, which the chart decides" $flag) }}
{{- end }}
{{- $text := ternary $value (toJson $value) (kindIs "string" $value) }}
- {{ printf "--%s=%s" $flag $text | replace "$" "$$" | quote }}
{{- end }}
{{- end }}

{{/* What all pods have. Takes the root and a uid. */}}
{{- define "unstick.podBasics" -}}
{{- $uid := int64 (index . 1) -}}
automountServiceAccountToken: false
# They would add variables that start with UNSTICK_.
enableServiceLinks: false
imagePullSecrets: {{ toJson (index . 0).Values.imagePullSecrets }}
securityContext:
  runAsNonRoot: {{ gt $uid 0 }}
  runAsUser: {{ $uid }}
  runAsGroup: {{ $uid }}
  fsGroup: {{ $uid }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "unstick.confined" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
{{- end }}

{{/* An emptyDir is root's and open to all, so Unstick makes a private folder inside it. */}}
{{- define "unstick.runtimeDir" -}}
{name: UNSTICK_RUNTIME_DIR, value: /run/unstick/sockets}
{{- end }}

{{/*
Lays the user's part of a spec over the chart's, which is YAML text. Maps are merged, and the
lists that both must add to are joined, with the chart's items first.
*/}}
{{- define "unstick.overlay" -}}
{{- $ours := fromYaml (index . 0) }}
{{- with $ours.Error }}{{ fail . }}{{ end }}
{{- $theirs := deepCopy (index . 1 | default dict) }}
{{- range list "env" "volumeMounts" "volumes" "containers" "initContainers" "resourceClaims" }}
{{- if and (hasKey $ours .) (hasKey $theirs .) }}
{{- $_ := set $theirs . (concat (get $ours .) (get $theirs .)) }}
{{- end }}
{{- end }}
{{- toYaml (mergeOverwrite $ours $theirs) }}
{{- end }}
