{{- $name := include "amserve.name" . }}
{{- $labels := include "amserve.labels" (list . "monitoring") | fromYaml }}
{{- if .Values.monitoring.operator }}
{{- $monitorLabels := merge (dict) .Values.monitoring.labels $labels }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  labels: {{ toJson $monitorLabels }}
spec:
  # The rules and the dashboard expect job="amserve".
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "amserve.selectorLabels" (list . "server") | nindent 6 }}
  podMetricsEndpoints:
    - {port: metrics, interval: 15s}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{ toJson $monitorLabels }}
spec: {{- .Files.Get "files/alerts.yml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{ merge (dict "grafana_dashboard" "1") $labels | toJson }}
data:
  amserve.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
