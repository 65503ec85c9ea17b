{{- range $shard, $name := splitList " " (include "amserve.shardNames" .) }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "amserve.labels" (list $ "server") | nindent 4 }}
spec:
  type: {{ $.Values.service.type }}
  selector: {{- include "amserve.shardSelectorLabels" (list $ $shard) | nindent 4 }}
  # The metrics port is unauthenticated, so it is omitted from this Service, which may be public.
  ports:
    - {name: grpc, port: {{ $.Values.service.port }}, targetPort: grpc}
    - {name: http, port: {{ include "amserve.httpPort" $ }}, targetPort: http}
---
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "amserve.name" . }}-pods
  labels: {{- include "amserve.labels" (list . "server") | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "amserve.selectorLabels" (list . "server") | nindent 4 }}
  ports:
    - {name: grpc, port: 50051}
    - {name: http, port: 50080}
    - {name: metrics, port: 9464}
