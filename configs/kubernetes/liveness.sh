#!/bin/sh
# A liveness probe for a server. It fails only if a job is stuck on this pod's own evidence: never
# because one is idle, busy or waiting for another pod, or because the check could not run.
# Start `gpuwatch daemon --no-stress` beside the server.
! gpuwatch --once --no-stress --scope job --json 2>/dev/null | grep -Eq '"stuck": *true'
