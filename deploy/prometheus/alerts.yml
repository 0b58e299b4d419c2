groups:
  - name: qfleet
    rules:
      - alert: QfleetRunDown
        expr: up{job="qfleet"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} does not answer. If its trainer died, the same command resumes it."

      - alert: QfleetRunStalled
        expr: >-
          changes(qfleet_env_steps_total[5m]) + changes(qfleet_updates_total[5m]) == 0
          and ignoring (state) qfleet_state{state="running"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} makes no steps and no updates. See the notices in `qfleet status`."

      - alert: QfleetActorsMissing
        expr: qfleet_actors_wanted - qfleet_actors > 0
        for: 15m # a cloud machine takes minutes to start
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} lacks {{ $value }} actors. Add machines, or scale down."

      # Healthy values level off. Divergence is exponential, so it doubles again and again.
      - alert: QfleetQDiverging
        expr: >-
          abs(qfleet_q_mean) > 100
          and abs(qfleet_q_mean) > 2 * abs(qfleet_q_mean offset 5m)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Q-values of {{ $labels.run }} keep doubling. Lower the learning rate."

      - alert: QfleetCheckpointOld
        expr: >-
          qfleet_checkpoint_age_seconds > 1800
          or (qfleet_train_seconds_total - qfleet_train_seconds_total offset 30m > 0
          unless qfleet_checkpoint_age_seconds)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} has written no checkpoint for half an hour. Check its storage."

      - alert: QfleetGpuIdle
        expr: avg_over_time(qfleet_gpu_busy_ratio[5m]) < 0.1 and qfleet_gpu_busy_ratio
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The GPU of {{ $labels.run }} is nearly idle. See the advice in `qfleet status`."
