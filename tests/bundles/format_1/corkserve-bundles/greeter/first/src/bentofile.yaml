args: {whom: world}
labels: {team: search}
envs: [{name: LEVEL, value: high}]
python: {lock_packages: false}
