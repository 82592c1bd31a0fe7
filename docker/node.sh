#!/usr/bin/env bash
# Usage: repliq-node
#
# Lets mpirun start ranks in this container. The job's containers share ~/.ssh, and one key there
# stands for both the hosts and the user. If none was mounted, this makes one.
set -euo pipefail
cd ~/.ssh
if [[ ! -e authorized_keys ]]; then
  (
    flock 3
    [[ -e id_rsa ]] || ssh-keygen -q -t rsa -N '' -C repliq -f id_rsa
    cp id_rsa.pub authorized_keys
  ) 3<.
fi
exec /usr/sbin/sshd -D -e -f /etc/ssh/repliq_sshd_config
