using System;
using Inlay.Interop;

namespace Inlay
{
    /// <summary>Why a call failed.</summary>
    public enum InlayStatus
    {
        /// <summary>The call succeeded.</summary>
        Ok = Native.INLAY_STATUS_OK,
        /// <summary>An argument is wrong. The call changed nothing.</summary>
        InvalidArgument = Native.INLAY_STATUS_INVALID_ARGUMENT,
        /// <summary>A handle is null, destroyed or of another type.</summary>
        InvalidHandle = Native.INLAY_STATUS_INVALID_HANDLE,
        /// <summary>A handle is in use by another call.</summary>
        Busy = Native.INLAY_STATUS_BUSY,
        /// <summary>A file is missing, unreadable or malformed.</summary>
        BadFile = Native.INLAY_STATUS_BAD_FILE,
        /// <summary>The request is well formed, but this library or GPU does not implement it.</summary>
        Unsupported = Native.INLAY_STATUS_UNSUPPORTED,
        /// <summary>There is no usable driver, GPU or NVRTC.</summary>
        Unavailable = Native.INLAY_STATUS_UNAVAILABLE,
        /// <summary>The driver or the kernel compiler reported an error.</summary>
        Cuda = Native.INLAY_STATUS_CUDA,
        /// <summary>Memory or threads ran out.</summary>
        OutOfMemory = Native.INLAY_STATUS_OUT_OF_MEMORY,
        /// <summary>A result holds an infinity or a NaN.</summary>
        NonFinite = Native.INLAY_STATUS_NON_FINITE,
        /// <summary>A callback or flag stopped the call. A token gives an OperationCanceledException instead.</summary>
        Cancelled = Native.INLAY_STATUS_CANCELLED,
        /// <summary>A bug in the library.</summary>
        Internal = Native.INLAY_STATUS_INTERNAL,
    }

    /// <summary>A call into the library failed. The message names the argument, its value and the remedy.</summary>
    public sealed class InlayException : Exception
    {
        internal InlayException(InlayStatus status, string message, Exception? cause = null) : base(message, cause)
        {
            Status = status;
        }

        /// <summary>The category of the failure.</summary>
        public InlayStatus Status { get; }
    }
}
