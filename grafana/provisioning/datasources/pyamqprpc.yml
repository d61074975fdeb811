# Grafana fills in the variable from its environment.
apiVersion: 1
datasources:
  - name: Prometheus (pyamqprpc)
    uid: pyamqprpc-prometheus
    type: prometheus
    access: proxy
    url: $PROMETHEUS_URL
    jsonData:
      # Must equal the scrape interval, since Grafana derives the window of each rate from it.
      timeInterval: 5s
