groups:
  - name: billet
    rules:
      # Only the leader reports these, so the maximum is its figure. An autoscaler's adapter looks for the namespace.
      - record: billet_cpu_demand
        expr: max by (namespace) (billet_resources_used{resource="CPU"} + billet_resources_unmet{resource="CPU"})
      - alert: BilletHasNoLeader
        expr: absent(billet_leader == 1)
        for: 1m
      - alert: BilletHasLostANode
        expr: increase(billet_nodes_lost_total[10m]) > 0
      - alert: BilletGroupsAreUnderRepair
        expr: billet_placement_groups{state="repairing"} > 0
        for: 10m
