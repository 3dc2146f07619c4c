# Replicas of one server. They need the secret `acclimate` with a `token`, and the shared volume `fleet`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: acclimate
spec:
  replicas: 3
  selector:
    matchLabels: { app: acclimate }
  template:
    metadata:
      labels: { app: acclimate }
    spec:
      enableServiceLinks: false # they would add variables called ACCLIMATE_...
      containers:
        - name: server
          image: acclimate # the name under which you pushed it
          ports:
            - containerPort: 8000
          env:
            - name: ACCLIMATE_TOKEN
              valueFrom:
                secretKeyRef: { name: acclimate, key: token }
            - name: OMP_NUM_THREADS # or PyTorch starts a thread for each of the node's cores
              value: "2"
          resources:
            requests: { cpu: 2, memory: 2Gi }
          readinessProbe:
            httpGet: { path: /v2/health/ready, port: 8000 }
          lifecycle:
            preStop: # time for the Service to stop sending requests
              exec: { command: [sleep, "5"] }
          volumeMounts:
            - { name: fleet, mountPath: /fleet, readOnly: true }
      volumes:
        - name: fleet
          persistentVolumeClaim: { claimName: fleet, readOnly: true }
---
apiVersion: v1
kind: Service
metadata:
  name: acclimate
spec:
  selector: { app: acclimate }
  ports:
    - { port: 80, targetPort: 8000 }
