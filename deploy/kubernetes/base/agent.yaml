apiVersion: apps/v1
kind: Deployment
metadata:
  name: billet-agent
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: billet-agent}
  template:
    metadata:
      labels: {app.kubernetes.io/name: billet-agent}
    spec:
      # The drain's 25 s, and time to end what is left.
      terminationGracePeriodSeconds: 35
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
            - agent
            - --address=billet:7380
            - --probe-listen=0.0.0.0:7381
            - --credentials=/etc/billet
            - --log-format=json
            # The kubelet would start an agent that has exited again, and it would join as a new node.
            - --stay-after-drain
          ports:
            - {name: probes, containerPort: 7381}
          startupProbe:
            grpc: {port: 7381, service: liveness}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            grpc: {port: 7381, service: liveness}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            grpc: {port: 7381, service: readiness}
            periodSeconds: 2
            timeoutSeconds: 3
          # The agent offers what the limits allow. Without them it would offer the whole machine.
          resources:
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: credentials, mountPath: /etc/billet, readOnly: true}
            - {name: home, mountPath: /var/lib/billet}
            - {name: tmp, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: credentials
          secret: {secretName: billet-client, defaultMode: 0440}
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        # The default of 64 MiB breaks NCCL and PyTorch's DataLoader. This counts toward the memory limit.
        - {name: shared-memory, emptyDir: {medium: Memory}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: billet-agent
spec:
  maxUnavailable: 25%
  selector:
    matchLabels: {app.kubernetes.io/name: billet-agent}
---
# Agents dial out. Only other agents connect to them, for values and for the ranks of a gang.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: billet-agent
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: billet-agent}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: billet-agent}
