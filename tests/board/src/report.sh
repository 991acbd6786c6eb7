# shellcheck shell=sh
# What a failed test prints about the board.
echo '--- guests'
khv list 2>&1
for guest in $(khv list | awk '$1 ~ /^[0-9]+$/ { print $1 }'); do
	echo "--- the end of guest $guest's log"
	khv logs "$guest" | tail -n 60
done
