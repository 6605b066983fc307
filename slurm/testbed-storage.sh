# The testbed's caching mounts and their faults. slurm/testbed reads this file, and its header lists the commands.
#
# Each host has its own bindfs, whose kernel cache remembers absence and attributes as an NFS client's does.
# A stopped bindfs is a stalled server, and strace makes its system calls fail.
# shellcheck shell=bash

declare -A CALLS=(
    [open]='?open,openat' [read]=pread64 [write]=pwrite64 [sync]=fsync,fdatasync [rename]='?rename,renameat,renameat2'
    [link]='?link,linkat' [stat]='?lstat,newfstatat' [list]=getdents64 [mkdir]='?mkdir,mkdirat'
)
CALLS[any]=$(IFS=, && echo "${CALLS[*]}")

hosts() {  # hosts [HOST...]: those that are named, or else all that run
    local file
    (($# == 0)) || { echo "$@" && return; }
    for file in "$STATE"/pid/{login,node*}; do ! alive "${file##*/}" || echo "${file##*/}"; done
}

mount_on() {
    local folder seconds
    [[ -f $STATE/mount ]] || return 0
    { read -r seconds && read -r folder; } <"$STATE/mount"
    # shellcheck disable=SC2016
    daemon "$1" sh -c 'echo $$ >/run/bindfs.pid; exec bindfs -f -o "$1" "$2" "$2"' - \
        "attr_timeout=$seconds,entry_timeout=$seconds,negative_timeout=$seconds,nonempty" "$folder"
    await 10 "$1's mount" inside "$1" mountpoint -q "$folder"
}

mount_all() {
    local host
    hash bindfs 2>/dev/null || die "no bindfs: apt-get install bindfs"
    unmount_all
    printf '%s\n' "${2:-60}" "$(realpath "$1")" >"$STATE/mount"
    for host in $(hosts); do mount_on "$host"; done
}

# signal HOST NAME SIGNAL: to the process in /run/NAME.pid
# shellcheck disable=SC2016
signal() { inside "$1" sh -c 'test ! -s "/run/$1.pid" || kill "-$2" "$(cat "/run/$1.pid")"' - "$2" "$3"; }

unmount_all() {
    local host folder
    [[ -f $STATE/mount ]] || return 0
    folder=$(tail -1 "$STATE/mount")
    mend
    for host in $(hosts); do
        inside "$host" umount --lazy --no-canonicalize "$folder"
        signal "$host" bindfs KILL 2>/dev/null || true
        inside "$host" rm /run/bindfs.pid
    done
    rm "$STATE/mount"
}

stall() {
    local host
    for host in $(hosts "$@"); do signal "$host" bindfs STOP; done
}

# shellcheck disable=SC2016
is_traced() { inside "$1" sh -c 'grep -q "^TracerPid:.[1-9]" "/proc/$(cat /run/bindfs.pid)/status"'; }
is_untraced() { ! is_traced "$1"; }

mend() {
    local host
    for host in $(hosts "$@"); do
        if is_traced "$host"; then
            signal "$host" strace TERM
            await 10 "strace to let go on $host" is_untraced "$host"
        fi
        signal "$host" bindfs CONT
    done
}

trace() {  # trace HOST CALLS [OPTION...]: the calls are listed in the log HOST.calls
    mend "$1"
    # shellcheck disable=SC2016
    daemon "$1" sh -c 'echo $$ >/run/strace.pid; exec strace -qq -p "$(cat /run/bindfs.pid)" "$@"' - \
        -o "$LOG/$1.calls" -e "trace=$2" "${@:3}"
    await 10 "strace to attach on $1" is_traced "$1"
}

inject() {  # inject WHEN HOST OPERATION [ERROR]
    local calls=${CALLS[$3]:-}
    [[ $calls ]] || die "the operations are: ${!CALLS[*]}"
    trace "$2" "$calls" -e "inject=$calls:error=${4:-EIO}:when=$1"
}
