# How mpirun reaches the nodes; sourced by node.sh. Where RANKUP_RSH names another agent, there is no ssh.

# The run's one key is both the login key and the host key, so both ends are verified.
serve() {
  [ -z "$RANKUP_RSH" ] || return 0
  sshd=$(command -v sshd || echo /usr/sbin/sshd)
  for program in ssh "$sshd"; do
    command -v "$program" >/dev/null || {
      echo "rankup: $program is missing: install OpenSSH's client and server in the image, or use torchrun"
      exit 127
    }
  done
  key=/rankup-ssh/id
  [ -e $key ] || key=/rankup-ssh/id_rsa
  (umask 077; cat $key >"$RANKUP_DIR/id")
  echo "* $(cat $key.pub)" >"$RANKUP_DIR/known_hosts"
  [ "$RANKUP_ROLE" != launcher ] || return 0
  mkdir -p /run/sshd 2>/dev/null || true
  set -- -e -f /dev/null -p "$ssh_port" -h "$RANKUP_DIR/id" -o AuthorizedKeysFile=$key.pub -o StrictModes=no \
    -o PasswordAuthentication=no -o ChallengeResponseAuthentication=no -o PidFile=none -o LogLevel=ERROR \
    -o ClientAliveInterval=10
  "$sshd" -t "$@"
  "$sshd" -D "$@" &
}

# rsh HOST COMMAND...: run a shell command on HOST, in the environment that its own `prepare` left.
rsh() {
  host=$1; shift
  remote="sh '$RANKUP_FILES/node.sh' login '$(printf %s "$*" | sed "s/'/'\\\\''/g")'"
  [ -z "$RANKUP_RSH" ] || exec sh "$RANKUP_RSH" "$host" "$remote"
  exec ssh -F /dev/null -p "$ssh_port" -i "$RANKUP_DIR/id" -o UserKnownHostsFile="$RANKUP_DIR/known_hosts" \
    -o CheckHostIP=no -o BatchMode=yes -o ConnectTimeout=10 -o ConnectionAttempts=10 -o LogLevel=ERROR \
    "$host" "$remote"
}

login() {
  # The lead may get here a moment before this node has heard that the attempt began.
  for _ in $(seq 100); do [ -s "$RANKUP_DIR/attempt" ] || sleep 0.1; done
  enter sh -c "$1"
}

choose_hosts() {
  hostfile=$RANKUP_DIR/hostfile
  case $RANKUP_RSH in # only the launcher pod may use kubectl exec, and only with pod names
    */kubexec.sh) hostfile=/etc/mpi/hostfile; export OMPI_MCA_plm_rsh_no_tree_spawn=1 PRTE_MCA_plm_ssh_no_tree_spawn=1 ;;
  esac
  # Containers may not read each other's memory, and a pod's other interfaces do not route between nodes.
  export OMPI_MCA_btl_vader_single_copy_mechanism="${OMPI_MCA_btl_vader_single_copy_mechanism:-none}"
  interface=${NCCL_SOCKET_IFNAME#=}
  if [ -e "/sys/class/net/${interface:-none}" ] && [ -z "$OMPI_MCA_btl_tcp_if_include$OMPI_MCA_btl_tcp_if_exclude" ]; then
    export OMPI_MCA_btl_tcp_if_include="$interface"
  fi
}

# run_bare SECONDS: with no agent, the lead holds a login open on each worker, which ends when that does.
run_bare() {
  deadline=$(($(date +%s) + $1))
  if [ "$RANKUP_ROLE" != launcher ] && { [ -n "$RANKUP_LEAD" ] || [ "$NODE_RANK" != 0 ]; }; then
    trap 'exit 143' TERM
    until [ -e "$RANKUP_DIR/released" ]; do
      [ -e "$RANKUP_DIR/held" ] || in_time "the launcher"
      sleep 1
    done
    exit 0
  fi
  node=0
  while [ $node -lt "$NNODES" ]; do
    echo "$(echo "$RANKUP_PEERS" | sed "s/%d/$node/") slots=$NPROC_PER_NODE"
    node=$((node + 1))
  done >"$RANKUP_DIR/hostfile"
  choose_hosts
  mkfifo "$RANKUP_DIR/lifeline"
  exec 9<>"$RANKUP_DIR/lifeline"
  for worker in $(cut -d' ' -f1 "$hostfile"); do
    until (rsh "$worker" true) </dev/null 2>/dev/null; do in_time "$worker"; sleep 1; done
    (exec 9>&-; rsh "$worker" 'cd "$RANKUP_DIR"; touch held; cat; touch released') <"$RANKUP_DIR/lifeline" &
  done
  launch
}

in_time() {
  [ "$(date +%s)" -lt "$deadline" ] || { echo "rankup: $1 did not answer within the start_timeout"; exit 1; }
}
