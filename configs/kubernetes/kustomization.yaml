# kubectl apply -k configs/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: gpuwatch
resources: [rights.yaml, daemonset.yaml]
images:
  # Put the name that you pushed the image under here.
  - {name: gpuwatch, newName: gpuwatch, newTag: 0.1.0}
