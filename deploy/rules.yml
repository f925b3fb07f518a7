# Series are kept by run, not by target: a resumed run may move to another host, and the next run may take its port.
groups:
  - name: counterturn
    rules:
      - record: run:counterturn_seen_timestamp_seconds:max
        expr: max by (run) (timestamp(counterturn_run_info))
      - record: run:counterturn_steps_left:min
        expr: >-
          min by (run) ((counterturn_steps - (counterturn_step or counterturn_checkpoint_step))
          * on (job, instance) group_left (run) counterturn_run_info)
      - record: run:counterturn_entropy:max
        expr: max by (run) (counterturn_entropy * on (job, instance) group_left (run) counterturn_run_info)
      - record: run:counterturn_mismatch_kl:max
        expr: max by (run) (counterturn_mismatch_kl * on (job, instance) group_left (run) counterturn_run_info)
      # Medians keep one odd batch from raising an alert. The window should hold three steps or more.
      - record: run:counterturn_entropy:median30m
        expr: quantile_over_time(0.5, run:counterturn_entropy:max[30m]) and run:counterturn_entropy:max
      - record: run:counterturn_mismatch_kl:median30m
        expr: quantile_over_time(0.5, run:counterturn_mismatch_kl:max[30m]) and run:counterturn_mismatch_kl:max

      # A finished run also stops answering, perhaps before its last step was scraped.
      - alert: CounterturnDown
        expr: >-
          time() - last_over_time(run:counterturn_seen_timestamp_seconds:max[6h]) > 900
          and last_over_time(run:counterturn_steps_left:min[6h]) > 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} is unfinished, and has not answered for 15 minutes."

      - alert: CounterturnStalled
        expr: >-
          time() - max by (run) (counterturn_last_step_timestamp_seconds
          * on (job, instance) group_left (run) counterturn_run_info) > 1800
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} has ended no step for 30 minutes. See counterturn status."

      - alert: CounterturnFailures
        expr: >-
          sum by (run) (rate(counterturn_failed_episodes_total[30m])
          * on (job, instance) group_left (run) counterturn_run_info)
          / sum by (run) (rate(counterturn_episodes_total[30m])
          * on (job, instance) group_left (run) counterturn_run_info) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the episodes of {{ $labels.run }} fail. See the column cause of its episodes."

      - alert: CounterturnRestarts
        expr: >-
          sum by (run, pool) (increase(counterturn_restarts_total[1h])
          * on (job, instance) group_left (run) counterturn_run_info) > 4.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} has restarted its {{ $labels.pool }} five times or more in an hour."

      # The factors and margins of these two are those of the trainer's own warnings, in cluster/monitoring/alarms.py.
      # Their first condition keeps a noisy metric quiet while it stays within its usual range.
      - alert: CounterturnEntropyRising
        expr: >-
          min_over_time(run:counterturn_entropy:max[30m])
          > quantile_over_time(0.95, run:counterturn_entropy:max[6h] offset 1h)
          and run:counterturn_entropy:median30m
          > 1.5 * min_over_time(run:counterturn_entropy:median30m[7d]) + 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The entropy of {{ $labels.run }} is rising. learner.lr may be too high."

      - alert: CounterturnMismatchRising
        expr: >-
          min_over_time(run:counterturn_mismatch_kl:max[30m])
          > quantile_over_time(0.95, run:counterturn_mismatch_kl:max[6h] offset 1h)
          and run:counterturn_mismatch_kl:median30m
          > 3.0 * min_over_time(run:counterturn_mismatch_kl:median30m[7d]) + 0.001
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Sampler and learner of {{ $labels.run }} are drifting apart under the same weights."
