{{- if .Values.cluster.enabled }}
{{- $name := printf "%s-nats" (include "amserve.name" .) }}
{{- $nats := .Values.cluster.nats }}
{{- $labels := include "amserve.labels" (list . "nats") }}
{{- $selector := include "amserve.selectorLabels" (list . "nats") }}
{{- if or (lt (int $nats.nodes) 3) (lt (int .Values.cluster.shards) 1) }}
{{- fail "cluster.nats.nodes must be at least 3, and cluster.shards at least 1" }}
{{- end }}
{{- if not $nats.existingSecret }}
{{- $data := (lookup "v1" "Secret" .Release.Namespace $name).data }}
{{- if not $data }}
{{- $ca := genCA "amserve-nats-ca" 3650 }}
{{- $hosts := list (printf "*.%s.%s.svc" $name .Release.Namespace) "localhost" }}
{{- $certificate := genSignedCert "amserve-nats" nil $hosts 3650 $ca }}
{{- $data = dict
  "password" (randAlphaNum 40 | b64enc)
  "ca.crt" (b64enc $ca.Cert)
  "tls.crt" (b64enc $certificate.Cert)
  "tls.key" (b64enc $certificate.Key) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
data: {{ toJson $data }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
data:
  nats.conf: {{ .Files.Get "files/nats.conf" | replace "0.0.0.0" .Values.listenHost | toJson }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  clusterIP: None
  # The nodes must resolve each other before any becomes ready.
  publishNotReadyAddresses: true
  selector: {{- $selector | nindent 4 }}
  ports:
    - {name: client, port: 4222}
    - {name: routes, port: 6222}
    - {name: monitor, port: 8222}
---
{{ include "amserve.podDisruptionBudget" (list $name $selector) }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ int $nats.nodes }}
  serviceName: {{ $name }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        checksum/config: {{ .Files.Get "files/nats.conf" | sha256sum | quote }}
    spec:
      {{- include "amserve.podDefaults" . | nindent 6 }}
      {{- include "amserve.podAntiAffinity" $selector | nindent 6 }}
      terminationGracePeriodSeconds: 60
      containers:
        - name: nats
          image: {{ quote $nats.image }}
          {{- include "amserve.containerSecurityContext" . | nindent 10 }}
          args: [nats-server, --config, /etc/nats/nats.conf]
          env:
            - name: NATS_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: NATS_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ include "amserve.natsSecretName" . }}, key: password}
            - {name: NATS_QUOTED_PASSWORD, value: "'$(NATS_PASSWORD)'"}
            - name: NATS_ROUTES
              value: '["nats://{{ include "amserve.natsHosts" . | replace " " `:6222", "nats://` }}:6222"]'
            {{- with (($nats.resources).limits).memory }}
            # 3/4 of the limit. Go treats it as a soft limit, and only for memory that it manages.
            {{- $mebibytes := include "amserve.mebibytes" (list "cluster.nats.resources" .) }}
            - {name: GOMEMLIMIT, value: {{ div (mul $mebibytes 3) 4 }}MiB}
            {{- end }}
          ports:
            - {name: client, containerPort: 4222}
            - {name: routes, containerPort: 6222}
            - {name: monitor, containerPort: 8222}
          # A rolling update waits for this probe until the node's stream replicas have caught up.
          startupProbe:
            httpGet: {path: /healthz, port: monitor}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div (add1 .Values.recoverySeconds) 2 }}
          readinessProbe:
            httpGet: {path: "/healthz?js-server-only=true", port: monitor}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: "/healthz?js-enabled-only=true", port: monitor}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson $nats.resources }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: config, mountPath: /etc/nats, readOnly: true}
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
        - {name: tls, secret: {secretName: {{ include "amserve.natsSecretName" . }}, defaultMode: 0440}}
  volumeClaimTemplates:
    {{- include "amserve.volumeClaimTemplate" $nats.persistence | nindent 4 }}
{{- end }}
