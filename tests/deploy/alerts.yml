# promtool test rules tests/deploy/alerts.yml
# In each case the run "bad" must raise the alert, and the runs beside it must not.
rule_files:
  - ../../deploy/rules.yml
evaluation_interval: 1m

tests:
  - name: down, beside a run that finished and one that moved to another host
    interval: 1m
    input_series:
      - {series: 'counterturn_run_info{instance="a", run="bad"}', values: 1x10 stale}
      - {series: 'counterturn_steps{instance="a"}', values: 100x10 stale}
      - {series: 'counterturn_step{instance="a"}', values: 0+1x10 stale}
      - {series: 'counterturn_run_info{instance="b", run="finished"}', values: 1x10 stale}
      - {series: 'counterturn_steps{instance="b"}', values: 11x10 stale}
      - {series: 'counterturn_step{instance="b"}', values: 0+1x10 stale}
      - {series: 'counterturn_checkpoint_step{instance="b"}', values: 0x10 stale}
      - {series: 'counterturn_run_info{instance="c", run="moved"}', values: 1x10 stale}
      - {series: 'counterturn_steps{instance="c"}', values: 100x10 stale}
      - {series: 'counterturn_step{instance="c"}', values: 0+1x10 stale}
      - {series: 'counterturn_run_info{instance="d", run="moved"}', values: _x20 1x20}
    alert_rule_test:
      - {eval_time: 24m, alertname: CounterturnDown}
      - eval_time: 30m
        alertname: CounterturnDown
        exp_alerts:
          - exp_labels: {run: bad, severity: critical}
            exp_annotations: {summary: "bad is unfinished, and has not answered for 15 minutes."}

  - name: stalled, beside a run that steps
    interval: 1m
    input_series:
      - {series: 'counterturn_run_info{instance="a", run="bad"}', values: 1x60}
      - {series: 'counterturn_last_step_timestamp_seconds{instance="a"}', values: 0+60x10 600x49}
      - {series: 'counterturn_run_info{instance="b", run="good"}', values: 1x60}
      - {series: 'counterturn_last_step_timestamp_seconds{instance="b"}', values: 0+60x60}
    alert_rule_test:
      - {eval_time: 39m, alertname: CounterturnStalled}
      - eval_time: 41m
        alertname: CounterturnStalled
        exp_alerts:
          - exp_labels: {run: bad, severity: critical}
            exp_annotations: {summary: bad has ended no step for 30 minutes. See counterturn status.}

  - name: failures, beside a run with few and one with no episodes
    interval: 1m
    input_series:
      - {series: 'counterturn_run_info{instance="a", run="bad"}', values: 1x60}
      - {series: 'counterturn_episodes_total{instance="a"}', values: 0+100x60}
      - {series: 'counterturn_failed_episodes_total{instance="a"}', values: 0+6x60}
      - {series: 'counterturn_run_info{instance="b", run="good"}', values: 1x60}
      - {series: 'counterturn_episodes_total{instance="b"}', values: 0+100x60}
      - {series: 'counterturn_failed_episodes_total{instance="b"}', values: 0+4x60}
      - {series: 'counterturn_run_info{instance="c", run="idle"}', values: 1x60}
      - {series: 'counterturn_episodes_total{instance="c"}', values: 0x60}
      - {series: 'counterturn_failed_episodes_total{instance="c"}', values: 0x60}
    alert_rule_test:
      - {eval_time: 3m, alertname: CounterturnFailures}
      - eval_time: 40m
        alertname: CounterturnFailures
        exp_alerts:
          - exp_labels: {run: bad, severity: warning}
            exp_annotations: {summary: Over 5% of the episodes of bad fail. See the column cause of its episodes.}

  - name: five restarts in one pool, beside four in another
    interval: 1m
    input_series:
      - {series: 'counterturn_run_info{instance="a", run="bad"}', values: 1x150}
      - {series: 'counterturn_restarts_total{instance="a", pool="replicas"}', values: 0x60 1+1x4 5x84}
      - {series: 'counterturn_restarts_total{instance="a", pool="workers"}', values: 0x60 1+1x3 4x85}
    alert_rule_test:
      - eval_time: 70m
        alertname: CounterturnRestarts
        exp_alerts:
          - exp_labels: {run: bad, pool: replicas, severity: warning}
            exp_annotations: {summary: bad has restarted its replicas five times or more in an hour.}
      - {eval_time: 140m, alertname: CounterturnRestarts}

  - name: entropy rising, beside a smaller rise, a spike, a noisy run, and a new run on an old run's port
    interval: 1m
    input_series:
      - {series: 'counterturn_run_info{instance="a", run="bad"}', values: 1x100 stale}
      - {series: 'counterturn_entropy{instance="a"}', values: 1x40 1.56x59 stale}
      - {series: 'counterturn_run_info{instance="b", run="good"}', values: 1x100}
      - {series: 'counterturn_entropy{instance="b"}', values: 1x40 1.54x59}
      - {series: 'counterturn_run_info{instance="c", run="spike"}', values: 1x100}
      - {series: 'counterturn_entropy{instance="c"}', values: 1x70 9x9 1x19}
      - {series: 'counterturn_run_info{instance="e", run="noisy"}', values: 1x100}
      - {series: 'counterturn_entropy{instance="e"}', values: 1x9 3x4 1x29 2x55}
      - {series: 'counterturn_run_info{instance="d", run="old"}', values: 1x40 stale}
      - {series: 'counterturn_run_info{instance="d", run="new"}', values: _x41 1x59}
      - {series: 'counterturn_entropy{instance="d"}', values: 1x40 3x59}
    alert_rule_test:
      - {eval_time: 50m, alertname: CounterturnEntropyRising}
      - eval_time: 80m
        alertname: CounterturnEntropyRising
        exp_alerts:
          - exp_labels: {run: bad, severity: warning}
            exp_annotations: {summary: The entropy of bad is rising. learner.lr may be too high.}
      - {eval_time: 105m, alertname: CounterturnEntropyRising}

  - name: mismatch rising, beside a smaller rise and a rise from nearly nothing
    interval: 1m
    input_series:
      - {series: 'counterturn_run_info{instance="a", run="bad"}', values: 1x100}
      - {series: 'counterturn_mismatch_kl{instance="a"}', values: 0.001x40 0.0041x59}
      - {series: 'counterturn_run_info{instance="b", run="good"}', values: 1x100}
      - {series: 'counterturn_mismatch_kl{instance="b"}', values: 0.001x40 0.0039x59}
      - {series: 'counterturn_run_info{instance="c", run="exact"}', values: 1x100}
      - {series: 'counterturn_mismatch_kl{instance="c"}', values: 0.0000001x40 0.0001x59}
    alert_rule_test:
      - {eval_time: 50m, alertname: CounterturnMismatchRising}
      - eval_time: 80m
        alertname: CounterturnMismatchRising
        exp_alerts:
          - exp_labels: {run: bad, severity: warning}
            exp_annotations: {summary: Sampler and learner of bad are drifting apart under the same weights.}
