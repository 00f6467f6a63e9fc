# Four workers, and a job that trains on them. First build an image named plait that holds this folder and
# `pip install ".[cluster,kubernetes]"`, then:
#   plait keygen cluster.pem
#   kubectl create secret generic plait-key --from-file=cluster.pem
#   kubectl apply -f examples/kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: plait-worker
spec:
  clusterIP: None
  selector: {app: plait-worker}
  ports:
    - {name: plait, port: 7000}
    - {name: metrics, port: 9100}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: plait-worker
spec:
  serviceName: plait-worker
  replicas: 4
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: plait-worker}
  template:
    metadata:
      labels: {app: plait-worker}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: worker
          image: plait
          imagePullPolicy: IfNotPresent
          command: [plait, worker, --listen, "0.0.0.0:7000", --key, /key/cluster.pem, --metrics-port, "9100"]
          env:
            - {name: PLAIT_CACHE_DIR, value: /tmp/plait}
          ports:
            - {name: plait, containerPort: 7000}
            - {name: metrics, containerPort: 9100}
          readinessProbe:
            tcpSocket: {port: metrics}  # a probe of the other port would be logged as a stranger
            periodSeconds: 2
          resources:
            limits: {cpu: "4", memory: 8Gi}
          volumeMounts:
            - {name: key, mountPath: /key, readOnly: true}
      volumes:
        - name: key
          secret: {secretName: plait-key, defaultMode: 0440}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: plait-client
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: plait-client
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: plait-client
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: plait-client}
subjects:
  - {kind: ServiceAccount, name: plait-client}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: plait-train
spec:
  template:
    spec:
      serviceAccountName: plait-client
      restartPolicy: OnFailure
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: client
          image: plait
          imagePullPolicy: IfNotPresent
          command: [python, examples/train_cluster.py, --kubernetes, app=plait-worker, --workers, "4", --key, /key/cluster.pem]
          env:
            - {name: PLAIT_CACHE_DIR, value: /tmp/plait}
          volumeMounts:
            - {name: key, mountPath: /key, readOnly: true}
      volumes:
        - name: key
          secret: {secretName: plait-key, defaultMode: 0440}
