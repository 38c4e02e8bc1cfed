"""Grade a whole class: `tirx-lab grade`.

uploads, layouts, roster    what was handed in, and by whom
store                       the output folder, from which a killed run resumes
machine, sandbox            what this machine measures, and how it isolates
marking, pool, cluster      one student; many, on every core; many, over Slurm
marks, faults, publishing   the gradebook and the pages
"""
