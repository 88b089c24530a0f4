apiVersion: v1
kind: Namespace
metadata:
  name: gpuwatch
  # Seeing the node's processes is more than the other levels of Pod Security allow.
  labels: {pod-security.kubernetes.io/enforce: privileged}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: gpuwatch}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpuwatch}
rules:
  # To set the node condition GPUFault.
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  # To ask whether a pod whose rank has just died was OOMKilled or evicted.
  - {apiGroups: [""], resources: [pods], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpuwatch}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuwatch}
subjects:
  - {kind: ServiceAccount, name: gpuwatch}
