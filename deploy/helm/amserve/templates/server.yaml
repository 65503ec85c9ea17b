{{- $name := include "amserve.name" . }}
{{- $tls := .Values.tls }}
{{- $cluster := .Values.cluster }}
{{- if and $tls.mutual (not $tls.existingSecret) }}
{{- fail "tls.mutual needs tls.existingSecret" }}
{{- end }}
{{- $env := dict
  "AMSERVE_DATA" "/data"
  "AMSERVE_LISTEN" (printf "%s:50051" .Values.listenHost)
  "AMSERVE_HTTP" (printf "%s:50080" .Values.listenHost)
  "AMSERVE_METRICS" (printf "%s:9464" .Values.listenHost)
  "AMSERVE_GRACE" .Values.graceSeconds
  "AMSERVE_MAX_MEMORY" (include "amserve.maxMemory" .) }}
{{- if $tls.existingSecret }}
{{- $env = merge $env (dict "AMSERVE_TLS_CERT" "/tls/tls.crt" "AMSERVE_TLS_KEY" "/tls/tls.key") }}
{{- end }}
{{- if .Values.auth.keysSecret }}
{{- $env = set $env "AMSERVE_KEYS_FILE" "/keys/keys.toml" }}
{{- end }}
{{- if $tls.mutual }}
{{- $env = set $env "AMSERVE_TLS_CLIENT_CA" "/tls/ca.crt" }}
{{- end }}
{{- if $cluster.enabled }}
{{- $env = merge $env (dict
  "AMSERVE_NATS" (printf "tls://%s:4222" (include "amserve.natsHosts" . | replace " " ":4222,tls://"))
  "AMSERVE_NATS_MONITOR" (printf "http://%s:8222" (include "amserve.natsHosts" . | replace " " ":8222,http://"))
  "AMSERVE_NATS_USER" "amserve"
  "AMSERVE_NATS_TLS_CA" "/nats/ca.crt"
  "AMSERVE_NATS_REPLICAS" 3
  "AMSERVE_SHARDS" $cluster.shards) }}
{{- end }}
{{- /* The kubelet's gRPC probe does not support TLS, and a partitioned replica must not be restarted. */}}
{{- $plaintext := empty $tls.existingSecret }}
{{- $livenessProbe := ternary "grpc: {port: 50051}" "httpGet: {path: /healthz, port: metrics}" (and $plaintext (not $cluster.enabled)) }}
{{- $readinessProbe := ternary "grpc: {port: 50051}" "httpGet: {path: /readyz, port: metrics}" $plaintext }}
{{- range $shard, $statefulSetName := splitList " " (include "amserve.shardNames" .) }}
{{- with $ }}
{{- $selector := include "amserve.shardSelectorLabels" (list . $shard) }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $statefulSetName }}
  labels: {{- include "amserve.labels" (list . "server") | nindent 4 }}
spec:
  # Without NATS, a second pod would be an independent database.
  replicas: {{ ternary (int $cluster.replicas) 1 $cluster.enabled }}
  serviceName: {{ $name }}-pods
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- include "amserve.labels" (list . "server") | nindent 8 }}
        amserve/shard: {{ quote $shard }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "amserve.podDefaults" . | nindent 6 }}
      {{- include "amserve.podAntiAffinity" $selector | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .Values.graceSeconds 40 }}
      containers:
        - name: amserve
          {{- include "amserve.containerDefaults" . | nindent 10 }}
          args: [serve]
          env:
            {{- range $variable, $value := mergeOverwrite $env .Values.env }}
            - {name: {{ quote $variable }}, value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}}
            {{- end }}
            - name: AMSERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: {{ include "amserve.apiKeySecretName" . }}, key: api-key}
            - name: AMSERVE_READ_ONLY_KEY
              valueFrom:
                secretKeyRef: {name: {{ include "amserve.apiKeySecretName" . }}, key: read-only-key, optional: true}
            {{- if $cluster.enabled }}
            - {name: AMSERVE_SHARD, value: {{ quote $shard }}}
            - name: AMSERVE_NATS_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ include "amserve.natsSecretName" . }}, key: password}
            {{- end }}
            # OpenBLAS would start a thread for each core of the node.
            - name: OPENBLAS_NUM_THREADS
              valueFrom:
                resourceFieldRef: {resource: limits.cpu}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 50080}
            - {name: metrics, containerPort: 9464}
          startupProbe:
            {{ $livenessProbe }}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div (add1 .Values.recoverySeconds) 2 }}
          readinessProbe:
            {{ $readinessProbe }}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            {{ $livenessProbe }}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          {{- if $cluster.enabled }}
          # New connections arrive until the endpoint's removal has propagated to every node.
          lifecycle:
            preStop: {exec: {command: [sleep, "5"]}}
          {{- end }}
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            {{- if $cluster.enabled }}
            - {name: nats, mountPath: /nats, readOnly: true}
            {{- else }}
            - {name: data, mountPath: /data}
            {{- end }}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.auth.keysSecret }}
            - {name: keys, mountPath: /keys, readOnly: true}
            {{- end }}
            {{- if $tls.existingSecret }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- with .Values.auth.keysSecret }}
        - {name: keys, secret: {secretName: {{ quote . }}, defaultMode: 0440}}
        {{- end }}
        {{- with $tls.existingSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}, defaultMode: 0440}}
        {{- end }}
{{- if $cluster.enabled }}
        - name: nats
          secret:
            secretName: {{ include "amserve.natsSecretName" . }}
            items: [{key: ca.crt, path: ca.crt}]
---
{{ include "amserve.podDisruptionBudget" (list $statefulSetName $selector) }}
{{- else }}
  volumeClaimTemplates:
    {{- include "amserve.volumeClaimTemplate" .Values.persistence | nindent 4 }}
{{- end }}
{{- end }}
{{- end }}
