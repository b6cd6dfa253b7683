# shellcheck shell=bash
# What test-engines and test-frameworks share. They source it from the repository's root.

unset PYTHONDONTWRITEBYTECODE  # Compiling such large packages again would double each start.

# Makes build/NAME-venv from the requirements in a folder whose name is NAME.
install() {
  local folder=$1 venv=build/${1##*/}-venv
  local bare=$folder/requirements-no-deps.txt
  local wanted
  wanted=$(cat "$folder"/requirements*.txt pyproject.toml | sha256sum)
  [[ -f $venv/.installed && $(<"$venv/.installed") == "$wanted" ]] && return

  echo "Installing ${folder##*/} and its PyTorch into $venv."
  if [[ ! -x build/uv-venv/bin/uv ]]; then
    "${PYTHON:-python3}" -m venv build/uv-venv
    build/uv-venv/bin/pip install --quiet uv
  fi
  [[ -x $venv/bin/python ]] || "${PYTHON:-python3}" -m venv --without-pip "$venv"
  local add=(build/uv-venv/bin/uv pip install --quiet --python "$venv/bin/python")
  "${add[@]}" --requirements "$folder/requirements.txt" grpcio protobuf pytest pytest-timeout
  [[ ! -f $bare ]] || "${add[@]}" --no-deps --requirements "$bare"
  "${add[@]}" --no-deps --editable .
  echo "$wanted" >"$venv/.installed"
}

# Engines and Ray listen on every interface whatever their settings, so they get a network with no
# way out.
isolated() {
  unshare --net --map-root-user sh -c 'ip link set lo up && exec "$@"' sh "$@"
}

check_isolation() {
  tools/install-packages test
  if ! isolated true; then
    echo "${0##*/}: this user cannot make a network namespace, which these tests need." >&2
    exit 1
  fi
}

# test_in FOLDER [pytest's arguments] runs that folder's tests, in its environment.
test_in() {
  local folder=$1 python=build/${1##*/}-venv/bin/python
  shift
  install "$folder"
  # What needs the network comes first.
  [[ ! -f $folder/download.py ]] || "$python" "$folder/download.py"
  PYTHONPATH=$PWD/clients/python:$PWD/tests HF_HUB_OFFLINE=1 \
    isolated "$python" -m pytest -q -o "testpaths=$folder" "$@"
}
