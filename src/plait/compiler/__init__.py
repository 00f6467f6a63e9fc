"""From a graph to machine code. The modules here serve every target; `cpu` schedules for the host."""
