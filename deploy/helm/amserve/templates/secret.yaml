{{- if not .Values.auth.existingSecret }}
{{- $name := include "amserve.name" . }}
{{- $existingData := (lookup "v1" "Secret" .Release.Namespace $name).data }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "amserve.labels" (list . "server") | nindent 4 }}
  annotations:
    # Retained on uninstall, like the data volume.
    helm.sh/resource-policy: keep
data: {{ $existingData | default (dict "api-key" (randAlphaNum 40 | b64enc)) | toJson }}
{{- end }}
