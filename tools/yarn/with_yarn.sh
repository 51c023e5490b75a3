#!/usr/bin/env bash
# Runs a command beside a two-node YARN cluster, in an environment that points skein at it.
# Run install.sh first. The cluster has no authentication, and containers can outlive it, so
# always run this under isolated.sh.
#
# Usage: tools/isolated.sh tools/yarn/with_yarn.sh COMMAND...
set -euo pipefail

if (($# == 0)); then
    echo "Usage: tools/isolated.sh $0 COMMAND..." >&2
    exit 2
fi
installed=$(cd "$(dirname "$0")/../.." && pwd)/.tools/yarn
if [[ ! -f $installed/stamp ]]; then
    echo "Hadoop is not installed: run tools/yarn/install.sh." >&2
    exit 1
fi

scratch=$(mktemp -d)
cluster=
finish() {
    # The cluster has nothing worth a slow, orderly shutdown.
    [[ -z $cluster ]] || { kill -KILL "$cluster" && wait "$cluster"; } 2>/dev/null || true
    rm -rf "$scratch" || true
}
trap finish EXIT

# YARN starts an application's master as $JAVA_HOME/bin/java.
export JAVA_HOME=${JAVA_HOME:-$(dirname "$(dirname "$(readlink -f "$(command -v java)")")")}
export HADOOP_CONF_DIR=$scratch/conf SKEIN_CONFIG=$scratch/skein PATH=$scratch/bin:$PATH
# Every JVM here is short-lived and mostly idle.
export JAVA_TOOL_OPTIONS="-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData -Xms32m"
export SKEIN_DRIVER_JAVA_OPTIONS=-Xmx128m

mkdir "$scratch"/{bin,conf,tmp}
# skein runs `yarn classpath --glob` and needs nothing else of the command.
jars=("$installed"/lib/*.jar)
printf '#!/usr/bin/env bash\n[[ $1 == classpath ]] && echo %q\n' \
    "$(IFS=: && echo "$HADOOP_CONF_DIR:${jars[*]}")" >"$scratch/bin/yarn"
chmod +x "$scratch/bin/yarn"
cat >"$HADOOP_CONF_DIR/log4j.properties" <<'PROPERTIES'
log4j.rootLogger=INFO,console
log4j.appender.console=org.apache.log4j.ConsoleAppender
log4j.appender.console.layout=org.apache.log4j.PatternLayout
log4j.appender.console.layout.ConversionPattern=%d %p %c{1}: %m%n
PROPERTIES

"$JAVA_HOME/bin/java" -Xmx384m -Djava.io.tmpdir="$scratch/tmp" \
    --add-opens java.base/java.lang=ALL-UNNAMED \
    -cp "$HADOOP_CONF_DIR:$installed/classes:$installed/lib/*" \
    MiniYarn "$scratch" "$installed/lib/*" >"$scratch/cluster.log" 2>&1 &
cluster=$!
until [[ -f $scratch/ready ]]; do
    if ! kill -0 "$cluster" 2>/dev/null || ((SECONDS > 120)); then
        tail -n 50 "$scratch/cluster.log" >&2
        echo "YARN did not start." >&2
        exit 1
    fi
    sleep 0.2
done

"$@"
