# Gives the runners' autoscalers their metric. These are values for the adapter's Helm chart:
#
#     helm upgrade --install prometheus-adapter prometheus-community/prometheus-adapter \
#         --values prometheus-adapter.yaml --set prometheus.url=http://prometheus.monitoring
#
# Without Helm, the list under `custom` is the `rules` of the adapter's own configuration file.
rules:
  custom:
    - seriesQuery: 'corkserve_worker_load_ratio{namespace!="",pod!=""}'
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      # A pod's value is the mean over its workers of each worker's sum over its methods. The `max`
      # counts a pod once if two jobs scrape it.
      metricsQuery: >-
        avg by (<<.GroupBy>>) (
          sum by (<<.GroupBy>>, worker_index) (
            max by (<<.GroupBy>>, worker_index, method_name) (<<.Series>>{<<.LabelMatchers>>})))
