# Replicas of one server. Their number is left out, so that applying this again does not undo `kubectl scale`.
# They need the secret `acclimate` with a `token`, and the shared volume `fleet`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: acclimate
spec:
  selector:
    matchLabels: { app: acclimate }
  template:
    metadata:
      labels: { app: acclimate }
    spec:
      enableServiceLinks: false # they would add variables called ACCLIMATE_...
      terminationGracePeriodSeconds: 35 # preStop, then up to 15 seconds for the requests in flight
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
          startupProbe: # the port opens once every adapter is loaded
            httpGet: { path: /v2/health/live, port: 8000 }
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /v2/health/live, port: 8000 }
            timeoutSeconds: 10
          readinessProbe:
            httpGet: { path: /v2/health/ready, port: 8000 }
            timeoutSeconds: 5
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
