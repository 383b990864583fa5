# Source this from bash or zsh. It leaves alone a toolkit that has been chosen already.
if [ -z "${ASCEND_HOME_PATH:-}" ]; then
    ASCEND_HOME_PATH="$(CDPATH= cd -- "$(dirname -- "${BASH_SOURCE:-$0}")" && pwd -P)"
    export ASCEND_HOME_PATH
    export ASCEND_TOOLKIT_HOME="${ASCEND_TOOLKIT_HOME:-$ASCEND_HOME_PATH}"
    export ASCEND_OPP_PATH="${ASCEND_OPP_PATH:-$ASCEND_HOME_PATH/opp}"
fi
