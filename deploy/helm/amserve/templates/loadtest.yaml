{{- $name := include "amserve.name" . }}
{{- $tls := .Values.tls }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}-loadtest
  labels: {{- include "amserve.labels" (list . "loadtest") | nindent 4 }}
  annotations:
    helm.sh/hook: test
spec:
  backoffLimit: 0
  activeDeadlineSeconds: {{ int .Values.loadtest.deadlineSeconds }}
  ttlSecondsAfterFinished: 86400
  template:
    metadata:
      labels: {{- include "amserve.labels" (list . "loadtest") | nindent 8 }}
    spec:
      {{- include "amserve.podDefaults" . | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: loadtest
          {{- include "amserve.containerDefaults" . | nindent 10 }}
          args: {{ prepend .Values.loadtest.args "loadtest" | toStrings | toJson }}
          env:
            - {name: AMSERVE_ADDRESS, value: {{ include "amserve.address" . | quote }}}
            - name: AMSERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: {{ include "amserve.apiKeySecretName" . }}, key: api-key}
            {{- if $tls.existingSecret }}
            - {name: AMSERVE_TLS_CA, value: /tls/ca.crt}
            {{- end }}
            {{- if $tls.mutual }}
            - {name: AMSERVE_TLS_CLIENT_CERT, value: /tls/tls.crt}
            - {name: AMSERVE_TLS_CLIENT_KEY, value: /tls/tls.key}
            {{- end }}
          resources: {{ toJson .Values.loadtest.resources }}
          {{- if $tls.existingSecret }}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - name: tls
          projected:
            defaultMode: 0440
            sources:
              - secret:
                  name: {{ quote $tls.existingSecret }}
                  items: [{key: ca.crt, path: ca.crt}]
              {{- if $tls.mutual }}
              - secret:
                  name: {{ .Values.loadtest.tlsSecret | default $tls.existingSecret | quote }}
                  items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]
              {{- end }}
          {{- end }}
