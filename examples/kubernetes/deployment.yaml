apiVersion: apps/v1
kind: Deployment
metadata:
  name: ports
spec:
  replicas: 2
  selector:
    matchLabels: {app: ports}
  template:
    metadata:
      labels: {app: ports}
    spec:
      terminationGracePeriodSeconds: 40
      containers:
        - name: ports
          image: ports  # with service.py, and pyamqprpc installed
          command: [python, service.py]
          env:
            - name: PROBE_ADDRESS
              value: "0.0.0.0:8080"
            - name: PYAMQPRPC_URL
              valueFrom:
                secretKeyRef: {name: broker, key: url}
          readinessProbe:
            httpGet: {port: 8080}
          livenessProbe:
            exec:
              command: [sh, -c, 'pyamqprpc ping ports --server "$HOSTNAME"; test $? -ne 5']
            timeoutSeconds: 10
