# shellcheck shell=bash
# The set-up that the scripts in ci/ share. Source it.
#
# The outermost script owns a scratch folder and removes it on exit; the scripts that it calls
# use the same one. Each `need_*` function does its work once per scratch folder, so call it
# before starting background steps that rely on it. Nothing is written to the checkout.

set -euo pipefail
umask 022
export PIP_DISABLE_PIP_VERSION_CHECK=1

checkout=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)
system_path=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin

fail() {
    echo "$0: $*" >&2
    exit 1
}

is_root() { ((EUID == 0)); }

remove_scratch() {
    stop_engine
    wait
    chmod -R u+rwX "$scratch" 2>/dev/null || true
    rm -rf "$scratch"
}

if [[ -v STOCKADE_CI_SCRATCH ]]; then
    scratch=$STOCKADE_CI_SCRATCH
else
    # Not /tmp, which a sandbox replaces with its own.
    scratch=$(mktemp -d /var/tmp/stockade-ci.XXXXXX)
    export STOCKADE_CI_SCRATCH=$scratch
    trap remove_scratch EXIT
    chmod 755 "$scratch"
    if is_root; then
        install -d -o nobody -g "$(id -g nobody)" "$scratch/nobody"
    fi
fi

snapshot=$scratch/snapshot.git # the checkout as it is now, committed or not
tree=$scratch/tree             # a clone of that, which every user can read
dev_venv=$scratch/dev          # the tree, editable, with the development tools
wheel_venv=$scratch/wheel      # the built wheel and its dependencies only

# Users

# Run a command as it is.
as_caller() { "$@"; }

# Run a command without privilege: root becomes `nobody`, with a clean environment.
as_ordinary_user() {
    if is_root; then
        setpriv --reuid nobody --regid "$(id -g nobody)" --clear-groups \
            env -i HOME="$scratch/nobody" USER=nobody LOGNAME=nobody PATH="$system_path" \
            LANG=C.UTF-8 ${CI:+CI="$CI"} ${TERM:+TERM="$TERM"} \
            ${DOCKER_HOST:+DOCKER_HOST="$DOCKER_HOST"} "$@"
    else
        "$@"
    fi
}

# The ways to run something that must work for every user.
users=(as_caller)
if is_root; then users+=(as_ordinary_user); fi

# with_path USER FOLDER COMMAND...: run a command with FOLDER first on that user's PATH.
with_path() {
    # shellcheck disable=SC2016
    "$1" sh -c 'PATH=$0:$PATH; exec "$@"' "${@:2}"
}

# without_network HOME NAME=VALUE... COMMAND...: run other people's programs as an ordinary user,
# with only these variables and a scratch home, in a network namespace that has only a loopback.
without_network() {
    local isolating=(--user --map-current-user --keep-caps)
    local dropping=(--inh-caps=-all --ambient-caps=-all)
    if is_root; then
        isolating=() dropping=(--reuid nobody --regid "$(id -g nobody)" --clear-groups)
    fi
    install -d -o "$(as_ordinary_user id -u)" "$1"
    PATH=$system_path unshare "${isolating[@]}" --net sh -c 'ip link set lo up && exec "$@"' - \
        setpriv "${dropping[@]}" env -i HOME="$1" LANG=C.UTF-8 "${@:2}"
}

# Steps. One that fails does not stop the others; `finish` reports them all.

failures=$(mktemp "$scratch/failures.XXXXXX")

step() {
    local started=$SECONDS status
    echo "== $*"
    # Testing the status with `if` or `||` would switch `set -e` off inside the step.
    set +e
    (
        set -e
        "$@"
    )
    status=$?
    set -e
    if ((status == 0)); then
        echo "== ok in $((SECONDS - started)) s: $*"
    else
        echo "== FAILED with status $status: $*" | tee -a "$failures"
    fi
}

# Start a step once fewer than two are running. Its output is shown when it ends.
background_step() {
    while (($(jobs -rp | wc -l) >= 2)); do wait -n || true; done
    (
        trap - INT QUIT # bash ignores these in background jobs
        log=$(mktemp "$scratch/log.XXXXXX")
        step "$@" >"$log" 2>&1
        cat "$log"
    ) &
}

finish() {
    wait
    if [[ -s $failures ]]; then
        fail "these steps failed:"$'\n'"$(<"$failures")"
    fi
}

# What a script can ask for

# need_packages [NAME...]: install those of packages.txt that are missing; by default, all.
# Set `package_list` to use another file.
need_packages() {
    local package probe missing=() sudo=()
    while read -r package probe; do
        [[ -n $package && $package != '#'* ]] || continue
        [[ $# == 0 || " $* " == *" $package "* ]] || continue
        as_ordinary_user sh -c "cd / && $probe" </dev/null &>/dev/null || missing+=("$package")
    done <"${package_list:-$checkout/ci/packages.txt}"
    ((${#missing[@]})) || return 0

    is_root || sudo=(sudo -n)
    if ! "${sudo[@]}" apt-get --version &>/dev/null; then
        echo "$0: cannot use apt here. Install these yourself: ${missing[*]}" >&2
        return 0
    fi
    echo "Installing ${missing[*]}"
    local apt=("${sudo[@]}" env DEBIAN_FRONTEND=noninteractive
        apt-get -qq -o DPkg::Lock::Timeout=120)
    # One unreachable source fails the update, though the others may have all that is needed.
    "${apt[@]}" update || true
    if [[ " ${missing[*]} " == *" postgresql "* ]]; then
        # The tests start servers of their own. Without a cluster, the package starts none.
        "${sudo[@]}" mkdir -p /etc/postgresql-common/createcluster.d
        echo 'create_main_cluster = false' |
            "${sudo[@]}" tee /etc/postgresql-common/createcluster.d/no-cluster.conf >/dev/null
    fi
    if [[ " ${missing[*]} " == *" openssh-server "* ]]; then
        # Likewise. While this file exists, neither the service nor its socket starts.
        "${sudo[@]}" install -D -m 644 /dev/null /etc/ssh/sshd_not_to_be_run
    fi
    "${apt[@]}" install --no-install-recommends "${missing[@]}" >/dev/null
}

# Point DOCKER_HOST at an engine: the one that answers there already, or else a private one.
need_engine() {
    local folder=$scratch/engine sudo=()
    answers() { curl -fsm 5 --unix-socket "$1" http://engine.test/_ping &>/dev/null; }
    need_packages curl
    if answers "${DOCKER_HOST:+${DOCKER_HOST#unix://}}"; then return 0; fi
    is_root || sudo=(sudo -n)
    "${sudo[@]}" true || fail "point DOCKER_HOST at a Docker engine, or run this as root."
    need_packages docker.io
    mkdir "$folder"
    # In a subshell, so that no `wait` waits for it.
    ("${sudo[@]}" env PATH=/usr/sbin:/usr/bin:/sbin:/bin "$checkout/ci/start-engine" "$folder" \
        "$(as_ordinary_user id -gn)" </dev/null &>"$folder/log" &)
    for _ in {1..300}; do
        if answers "$folder/socket"; then
            export DOCKER_HOST=unix://$folder/socket
            return 0
        fi
        sleep 0.1
    done
    fail "the Docker engine did not start:"$'\n'"$(tail "$folder/log")"
}

stop_engine() {
    [[ -s $scratch/engine/pid ]] || return 0
    local pid sudo=()
    pid=$(<"$scratch/engine/pid")
    is_root || sudo=(sudo -n)
    "${sudo[@]}" kill "$pid" || true
    for _ in {1..300}; do
        if [[ -e $scratch/engine/pid ]]; then sleep 0.1; fi
    done
    "${sudo[@]}" find /sys/fs/cgroup -depth -type d -path "*/stockade-ci-$pid*" -delete || true
    "${sudo[@]}" rm -rf "$scratch/engine"
}

need_snapshot() {
    [[ ! -e $snapshot ]] || return 0
    need_packages git
    local git=(env GIT_CONFIG_GLOBAL=/dev/null git -c user.name=CI -c user.email=ci@example.test)
    "${git[@]}" init -q --bare -b main "$snapshot"
    git+=(-C "$checkout" --git-dir="$snapshot" --work-tree=.)
    "${git[@]}" add --all
    "${git[@]}" commit -qm Snapshot
}

# Make a clean copy of the source, so that no build sees what another left.
clone_into() {
    need_snapshot
    git clone -q "$snapshot" "$1"
}

# Make a virtual environment, from a Python that an ordinary user can run too.
make_venv() {
    need_packages python3-venv libseccomp2
    local python suitable='import ensurepip, sys; sys.exit(sys.version_info < (3, 11))'
    while read -r python; do
        if as_ordinary_user "$python" -Ic "$suitable" 2>/dev/null; then
            "$python" -Im venv "$1"
            return
        fi
    done < <(type -ap "${PYTHON:-python3}" python3.{14,13,12,11})
    fail "found no Python 3.11 or newer that has venv and that an ordinary user can run."
}

need_dev_venv() {
    [[ ! -e $dev_venv/ready ]] || return 0
    echo "Installing the development tools"
    rm -rf "$tree" "$dev_venv"
    clone_into "$tree"
    make_venv "$dev_venv"
    "$dev_venv/bin/pip" install -q -e "${tree}[dev]"
    # The tests start many interpreters, which may be unable to save bytecode themselves.
    "$dev_venv/bin/python" -m compileall -q "$tree"/{src/stockade,policy,backends,broker}
    touch "$dev_venv/ready"
}

need_wheel_venv() {
    [[ ! -e $wheel_venv/ready ]] || return 0
    echo "Building and installing the wheel"
    local source=$scratch/wheel-source
    rm -rf "$source" "$wheel_venv"
    clone_into "$source"
    make_venv "$wheel_venv"
    "$wheel_venv/bin/pip" wheel -q --no-deps --wheel-dir "$source/dist" "$source"
    "$wheel_venv/bin/pip" install -q "$source"/dist/*.whl
    rm -rf "$source"
    touch "$wheel_venv/ready"
}

# Put the makers' builds of pnpm, yarn and mise beside the development tools. Debian has none, or
# old ones. pnpm keeps its settings differently from version 11, so the tests have one of each kind.
need_node_tools() {
    local folder=$scratch/node-tools
    [[ ! -e $dev_venv/bin/mise ]] || return 0
    echo "Installing pnpm, yarn and mise"
    npm install --silent --no-audit --no-fund --prefix "$folder/old" pnpm@10 yarn@1
    npm install --silent --no-audit --no-fund --prefix "$folder/new" pnpm@12 @yarnpkg/cli-dist@4 \
        "@jdxcode/mise-$(node -p 'process.platform + "-" + process.arch')"
    ln -s "$folder/old/node_modules/.bin/pnpm" "$dev_venv/bin/pnpm10"
    ln -s "$folder/old/node_modules/.bin/yarn" "$dev_venv/bin/yarn1"
    ln -s "$folder"/new/node_modules/.bin/{pnpm,yarn,mise} "$dev_venv/bin"
}

# All that the tests need. The system's packages and Python's are installed side by side.
need_test_tools() {
    need_packages git python3-venv libseccomp2
    [[ -e $dev_venv/ready ]] || background_step need_dev_venv
    need_packages
    need_engine
    finish
    need_node_tools
}
