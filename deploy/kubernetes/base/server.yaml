apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: billet-server
spec:
  serviceName: billet-peers
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: billet-server}
  template:
    metadata:
      labels: {app.kubernetes.io/name: billet-server}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "7381"}
    spec:
      # The sleep below, and the second that a server takes to stop.
      terminationGracePeriodSeconds: 10
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: billet
          image: billet
          args:
            - serve
            - --listen=0.0.0.0:7380
            - --probe-listen=0.0.0.0:7381
            - --credentials=/etc/billet
            - --tls-client-ca=/etc/billet/ca.pem
            - --log-format=json
          ports:
            - {name: grpc, containerPort: 7380}
            - {name: probes, containerPort: 7381}
          # The kubelet's gRPC probes have no TLS, and take a port only by its number.
          startupProbe:
            grpc: {port: 7381, service: liveness}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            grpc: {port: 7381, service: liveness}
            timeoutSeconds: 5
          readinessProbe:
            grpc: {port: 7381, service: readiness}
            periodSeconds: 2
            timeoutSeconds: 3
          # The Service sends it new connections for a moment after it has been told to stop.
          lifecycle:
            preStop: {sleep: {seconds: 3}}
          resources:
            requests: {cpu: "1", memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: credentials, mountPath: /etc/billet, readOnly: true}
      volumes:
        - name: credentials
          secret: {secretName: billet-server, defaultMode: 0440}
---
apiVersion: v1
kind: Service
metadata:
  name: billet
spec:
  selector: {app.kubernetes.io/name: billet-server}
  ports:
    - {name: grpc, port: 7380}
---
# Gives each server a name, which a standby needs before the leader is ready.
apiVersion: v1
kind: Service
metadata:
  name: billet-peers
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: billet-server}
  ports:
    - {name: grpc, port: 7380}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: billet-server
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: billet-server}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: billet-server
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: billet-server}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 7380}]
      from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels: {billet-access: "true"}
    # Health and metrics only.
    - ports: [{port: 7381}]
