# For `promtool test rules`. Each case has a sick run, and healthy ones that must stay quiet.
rule_files:
  - ../../deploy/prometheus/alerts.yml
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="qfleet", run="sick"}', values: 1 0x10}
      - {series: 'up{job="qfleet", run="blip"}', values: 1 1 1 0 1x5}
      - {series: 'up{job="other"}', values: 0x10}
    alert_rule_test:
      - {alertname: QfleetRunDown, eval_time: 2m}
      - alertname: QfleetRunDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: qfleet, run: sick}
            exp_annotations:
              summary: sick does not answer. If its trainer died, the same command resumes it.

  - interval: 1m
    input_series:
      - {series: 'qfleet_env_steps_total{run="sick"}', values: 0+100x5 500x30}
      - {series: 'qfleet_updates_total{run="sick"}', values: 0+10x5 50x30}
      - {series: 'qfleet_state{run="sick", state="running"}', values: 1x40}
      - {series: 'qfleet_env_steps_total{run="warming"}', values: 0+100x40}
      - {series: 'qfleet_updates_total{run="warming"}', values: 0x40}
      - {series: 'qfleet_state{run="warming", state="running"}', values: 1x40}
      - {series: 'qfleet_env_steps_total{run="starting"}', values: 0x40}
      - {series: 'qfleet_updates_total{run="starting"}', values: 0x40}
      - {series: 'qfleet_state{run="starting", state="running"}', values: 0x40}
    alert_rule_test:
      - {alertname: QfleetRunStalled, eval_time: 12m}
      - alertname: QfleetRunStalled
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, run: sick}
            exp_annotations:
              summary: sick makes no steps and no updates. See the notices in `qfleet status`.

  - interval: 1m
    input_series:
      - {series: 'qfleet_actors_wanted{run="sick"}', values: 8x30}
      - {series: 'qfleet_actors{run="sick"}', values: 5x30}
      - {series: 'qfleet_actors_wanted{run="booting"}', values: 8x30}
      - {series: 'qfleet_actors{run="booting"}', values: 0x10 8x20}
    alert_rule_test:
      - {alertname: QfleetActorsMissing, eval_time: 10m}
      - alertname: QfleetActorsMissing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, run: sick}
            exp_annotations:
              summary: sick lacks 3 actors. Add machines, or scale down.

  - interval: 5m
    input_series:
      - {series: 'qfleet_q_mean{run="sick"}', values: -20 -60 -200 -700 -3000 -9000 -40000}
      - {series: 'qfleet_q_mean{run="large"}', values: 10 300 900 1500 1900 2000 2000}
      - {series: 'qfleet_q_mean{run="early"}', values: 0.001 0.01 0.05 0.2 0.9 3 9}
    alert_rule_test:
      - {alertname: QfleetQDiverging, eval_time: 20m}
      - alertname: QfleetQDiverging
        eval_time: 26m
        exp_alerts:
          - exp_labels: {severity: warning, run: sick}
            exp_annotations:
              summary: Q-values of sick keep doubling. Lower the learning rate.

  - interval: 1m
    input_series:
      - {series: 'qfleet_checkpoint_age_seconds{run="sick"}', values: 0+60x60}
      - {series: 'qfleet_train_seconds_total{run="never"}', values: 0+60x60}
      - {series: 'qfleet_checkpoint_age_seconds{run="well"}', values: 30x60}
      - {series: 'qfleet_train_seconds_total{run="well"}', values: 0+60x60}
    alert_rule_test:
      - {alertname: QfleetCheckpointOld, eval_time: 30m}
      - alertname: QfleetCheckpointOld
        eval_time: 37m
        exp_alerts:
          - exp_labels: {severity: warning, run: sick}
            exp_annotations:
              summary: sick has written no checkpoint for half an hour. Check its storage.
          - exp_labels: {severity: warning, run: never}
            exp_annotations:
              summary: never has written no checkpoint for half an hour. Check its storage.

  - interval: 1m
    input_series:
      - {series: 'qfleet_gpu_busy_ratio{run="sick"}', values: 0.02x30}
      - {series: 'qfleet_gpu_busy_ratio{run="warming"}', values: 0x10 0.9x20}
    alert_rule_test:
      - {alertname: QfleetGpuIdle, eval_time: 10m}
      - alertname: QfleetGpuIdle
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, run: sick}
            exp_annotations:
              summary: The GPU of sick is nearly idle. See the advice in `qfleet status`.
