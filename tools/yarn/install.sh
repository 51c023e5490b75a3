#!/usr/bin/env bash
# Fetches Hadoop's jars into .tools/yarn and compiles MiniYarn.java, unless that is up to date.
# Needs Maven and JDK 17.
#
# Usage: tools/yarn/install.sh
set -euo pipefail

cd "$(dirname "$0")/../.."
target=.tools/yarn
stamp=$(cat tools/yarn/{install.sh,pom.xml,MiniYarn.java} | cksum)
[[ -f $target/stamp && $(<"$target/stamp") == "$stamp" ]] && exit

# From scratch, or the jars of an earlier version would stay on the class path.
rm -rf "$target"
mkdir -p "$target"
mvn --batch-mode --quiet --file tools/yarn/pom.xml -DoutputDirectory="$PWD/$target/lib" \
    org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies \
    >"$target/maven.log" 2>&1 || { cat "$target/maven.log" >&2; exit 1; }
"${JAVA_HOME:+$JAVA_HOME/bin/}javac" -proc:none -cp "$target/lib/*" -d "$target/classes" \
    tools/yarn/MiniYarn.java
echo "$stamp" >"$target/stamp"
