# The runtime class and the node's labels are those of NVIDIA's GPU Operator.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpuwatch
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gpuwatch}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpuwatch}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9835"}
    spec:
      serviceAccountName: gpuwatch
      # To see other pods' processes, by the pids that NVML gives.
      hostPID: true
      runtimeClassName: nvidia
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
                  # An open driver blocks its upgrade, so this pod leaves when the Operator pauses
                  # its own clients. Before version 26.7 it sets only the second label.
                  - key: nvidia.com/gpu.deploy.client
                    operator: NotIn
                    values: [paused-for-driver-upgrade, paused-for-mig-change]
                  - key: nvidia.com/gpu.deploy.device-plugin
                    operator: NotIn
                    values: [paused-for-driver-upgrade, paused-for-mig-change]
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: gpuwatch
          image: gpuwatch
          env:
            - name: GPUWATCH_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          # On the pod's own address, and not on the node's.
          ports:
            - {name: metrics, containerPort: 9835}
          # /metrics fails when the loop has been stuck for 30 s.
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            initialDelaySeconds: 30
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 1Gi}
          # With these rights /dev/kmsg is closed, so Xids come only as the driver's events.
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [SYS_PTRACE, DAC_READ_SEARCH]}
            # The default profile forbids reading a process that has another.
            appArmorProfile: {type: Unconfined}
          volumeMounts:
            - {name: state, mountPath: /var/lib/gpuwatch}
            - {name: socket, mountPath: /run/gpuwatch}
            - {name: container-logs, mountPath: /var/log/containers, readOnly: true}
            - {name: pod-logs, mountPath: /var/log/pods, readOnly: true}
      volumes:
        - name: state
          hostPath: {path: /var/lib/gpuwatch, type: DirectoryOrCreate}
        # The node's own `gpuwatch` reaches the daemon here, and so does `gpuwatch release`.
        - name: socket
          hostPath: {path: /run/gpuwatch, type: DirectoryOrCreate}
        # The kubelet's logs give each container's pod, and a dead one's last output.
        - name: container-logs
          hostPath: {path: /var/log/containers}
        - name: pod-logs
          hostPath: {path: /var/log/pods}
