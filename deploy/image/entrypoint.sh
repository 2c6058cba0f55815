#!/bin/sh
# The image's entry point. Started as root, it makes the caches writable, joins the groups that own
# the GPUs, and gives up root before any of Redshard runs. Started as anyone else, it changes no file.
set -eu

# `launch` takes `tune` as its first word, and finds it the model and the caches of a server.
case ${1:-} in
torchrun) ;;
doctor | bench) set -- redshard "$@" ;;
*) set -- redshard launch "$@" ;;
esac

# This exists only where it is mounted, as vLLM's users do.
if [ -d /root/.cache/huggingface ]; then
    export HF_HOME="${HF_HOME:-/root/.cache/huggingface}"
fi
# The results of tuning are kept under it.
if [ -w /data ]; then
    export HOME=/data
fi

# Under a rootless engine, root is already an ordinary user of the host, and has that user's GPUs.
read -r _ root_on_host _ </proc/self/uid_map
if [ "$(id -u)" != 0 ] || [ "$root_on_host" != 0 ]; then
    exec "$@"
fi
[ -w /data ] || export HOME=/tmp

downloads=${HF_HUB_CACHE:-${HUGGINGFACE_HUB_CACHE:-}}
previous=
for word; do
    case $previous in --download[-_]dir | --huggingface-hub-cache) downloads=$word ;; esac
    case $word in --download[-_]dir=* | --huggingface-hub-cache=*) downloads=${word#*=} ;; esac
    previous=$word
done

# A cache that belongs to someone stays theirs: the server runs as that user.
user=10001 group=10001
for folder in /data "${HF_HOME:-}" "$downloads"; do
    if [ -d "$folder" ] && [ "$(stat -Lc %u "$folder")" != 0 ]; then
        user=$(stat -Lc %u "$folder")
        [ "$(stat -Lc %g "$folder")" = 0 ] || group=$(stat -Lc %g "$folder")
    fi
done

# Of root's files, only the caches change hands. Other things in a volume, and links' targets, do not.
for folder in /data "${HF_HOME:-}" "$downloads"; do
    { [ -n "$folder" ] && mkdir -p "$folder" && [ -w "$folder" ]; } || continue
    find -H "$folder" -maxdepth 0 -user 0 -exec chown "$user:$group" {} + ||
        echo "Warning: $folder may not be writable" >&2
    for cache in "$folder"/models--* "$folder"/hub "$folder"/xet "$folder"/token \
        "$folder"/triton "$folder"/.locks "$folder"/.cache; do
        [ ! -e "$cache" ] || find "$cache" -xdev -user 0 -exec chown -h "$user:$group" {} + ||
            echo "Warning: $cache may not be writable" >&2
    done
done

# The numbers of the render and video groups differ from host to host.
groups=$({
    echo "$group"
    id -G | tr ' ' '\n' | grep -vx 0 || true
    find /dev/kfd /dev/dri -type c ! -perm -o=rw -printf '%G\n' 2>/dev/null || true
} | sort -nu | paste -sd,)

# TGI's line listens on port 80 of the host's own network, which takes this one privilege.
keep=-all
if setpriv --dump | grep -q 'bounding set:.*net_bind_service'; then
    keep=-all,+net_bind_service
fi
exec setpriv --reuid "$user" --regid "$group" --groups "$groups" --no-new-privs \
    --inh-caps "$keep" --ambient-caps "$keep" "$@"
