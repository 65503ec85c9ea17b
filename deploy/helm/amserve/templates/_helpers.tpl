{{/* At most 40 characters, so that pod names and revision labels fit the limit of 63. */}}
{{- define "amserve.name" -}}
{{- $name := ternary .Release.Name (printf "amserve-%s" .Release.Name) (hasPrefix "amserve" .Release.Name) | replace "." "-" -}}
{{- if gt (len $name) 40 -}}
{{- printf "%s-%s" (trunc 31 $name) (sha256sum $name | trunc 8) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end -}}

{{/* Argument: (list ROOT_CONTEXT COMPONENT). */}}
{{- define "amserve.selectorLabels" -}}
app.kubernetes.io/name: amserve
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "amserve.labels" -}}
{{ include "amserve.selectorLabels" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{- define "amserve.apiKeySecretName" -}}
{{ .Values.auth.existingSecret | default (include "amserve.name" .) | quote }}
{{- end -}}

{{- define "amserve.natsSecretName" -}}
{{ .Values.cluster.nats.existingSecret | default (printf "%s-nats" (include "amserve.name" .)) | quote }}
{{- end -}}

{{/* Space-separated host names of the NATS nodes. */}}
{{- define "amserve.natsHosts" -}}
{{- $name := include "amserve.name" . -}}
{{- range until (int .Values.cluster.nats.nodes) -}}
{{ if . }} {{ end }}{{ $name }}-nats-{{ . }}.{{ $name }}-nats.{{ $.Release.Namespace }}.svc
{{- end -}}
{{- end -}}

{{/* Space-separated StatefulSet and Service names: one per shard, or one for a single server. */}}
{{- define "amserve.shardNames" -}}
{{- if .Values.cluster.enabled -}}
{{- range until (int .Values.cluster.shards) -}}
{{ if . }} {{ end }}{{ include "amserve.name" $ }}-shard-{{ . }}
{{- end -}}
{{- else -}}
{{ include "amserve.name" . }}
{{- end -}}
{{- end -}}

{{/* `helm upgrade --reuse-values` omits a value that the installed chart lacked. */}}
{{- define "amserve.httpPort" -}}
{{ .Values.service.httpPort | default 50080 }}
{{- end -}}

{{- define "amserve.address" -}}
{{- range $shard, $name := splitList " " (include "amserve.shardNames" .) -}}
{{ if $shard }},{{ end }}{{ $name }}.{{ $.Release.Namespace }}.svc:{{ $.Values.service.port }}
{{- end -}}
{{- end -}}

{{/* Argument: (list ROOT_CONTEXT SHARD_INDEX). */}}
{{- define "amserve.shardSelectorLabels" -}}
{{ include "amserve.selectorLabels" (list (first .) "server") }}
amserve/shard: {{ last . | quote }}
{{- end -}}

{{/* Argument: selector labels. Prefers to schedule the selected pods on different nodes. */}}
{{- define "amserve.podAntiAffinity" -}}
affinity:
  podAntiAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        podAffinityTerm:
          topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels: {{- nindent 14 . }}
{{- end -}}

{{/* Argument: (list NAME SELECTOR_LABELS). */}}
{{- define "amserve.podDisruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ first . }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- last . | nindent 6 }}
{{- end -}}

{{/* Argument: (list RESOURCES_PATH MEMORY_LIMIT). */}}
{{- define "amserve.mebibytes" -}}
{{- $limit := toString (last .) -}}
{{- if not (regexMatch "^[0-9.]+[MG]i$" $limit) -}}
{{- fail (printf "%s.limits.memory must be in Mi or Gi, got %s" (first .) $limit) -}}
{{- end -}}
{{- mulf (regexFind "^[0-9.]+" $limit) (ternary 1024 1 (hasSuffix "Gi" $limit)) | int -}}
{{- end -}}

{{/*
Peak memory is 7/3 of --max-memory: the channels, a checkpoint's copy of them, and 1/3 for pending
requests. So --max-memory is 3/7 of the memory limit less 512Mi of process overhead.
*/}}
{{- define "amserve.maxMemory" -}}
{{- $limit := .Values.resources.limits.memory -}}
{{- $mebibytes := include "amserve.mebibytes" (list "resources" $limit) | int -}}
{{- if lt $mebibytes 768 -}}
{{- fail (printf "resources.limits.memory must be at least 768Mi, got %s" $limit) -}}
{{- end -}}
{{ div (mul (sub $mebibytes 512) 3) 7 }}Mi
{{- end -}}

{{/* Common to all pods. Meets the "restricted" Pod Security Standard. */}}
{{- define "amserve.podDefaults" -}}
automountServiceAccountToken: false
# Otherwise a Service named "amserve-metrics", for example, would inject AMSERVE_* variables.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
{{- end -}}

{{- define "amserve.containerSecurityContext" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end -}}

{{- define "amserve.containerDefaults" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{ include "amserve.containerSecurityContext" . }}
{{- end -}}

{{/* Argument: a map with "size" and "storageClass". */}}
{{- define "amserve.volumeClaimTemplate" -}}
- metadata: {name: data}
  spec:
    accessModes: [ReadWriteOnce]
    resources:
      requests: {storage: {{ quote .size }}}
    {{- with .storageClass }}
    storageClassName: {{ quote . }}
    {{- end }}
{{- end -}}
