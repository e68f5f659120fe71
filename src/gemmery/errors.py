"""The errors that gemmery raises. Each is raised before anything is written."""


class GemmError(Exception):
    """The base of every gemmery error."""


class ShapeError(GemmError, ValueError):
    """Shapes, strides or sizes that do not fit together."""


class ConfigError(GemmError, ValueError):
    """A configuration or an option that cannot be obeyed."""


class DTypeError(GemmError, TypeError):
    """An element type, or a kind of object, that is not supported."""


class DeviceError(GemmError, RuntimeError):
    """A device, driver or compiler that is missing or has failed, or arrays on different devices."""
