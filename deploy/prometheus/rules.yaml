groups:
  - name: billet
    rules:
      # Only the leader reports these, so the maximum is its figure.
      - record: billet_cpu_demand
        expr: max(billet_resources_used{resource="CPU"} + billet_resources_unmet{resource="CPU"})
      - alert: BilletHasNoLeader
        expr: absent(billet_leader == 1)
        for: 1m
      - alert: BilletGroupsAreUnderRepair
        expr: billet_placement_groups{state="repairing"} > 0
        for: 10m
