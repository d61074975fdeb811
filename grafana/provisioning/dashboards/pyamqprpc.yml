# Grafana fills in the variable from its environment: the folder that holds pyamqprpc.json.
apiVersion: 1
providers:
  - name: pyamqprpc
    type: file
    options:
      path: $PYAMQPRPC_DASHBOARDS
