using System;
using System.Runtime.ExceptionServices;
using System.Runtime.InteropServices;

namespace Inlay.Interop
{
    /// <summary>Turns the failure of a call in <see cref="Native"/> into an exception.</summary>
    public static unsafe class Calls
    {
        // No exception may cross native frames, so a callback's waits here until its call has returned.
        [ThreadStatic]
        private static Exception? fromCallback;

        /// <summary>Passes on the result of the call that this thread has just made, or throws its error.</summary>
        public static T Check<T>(T result)
        {
            var status = (InlayStatus)Native.inlay_last_status();
            Exception? cause = fromCallback;
            fromCallback = null;
            if (cause != null && (status == InlayStatus.Ok || status == InlayStatus.Cancelled))
            {
                ExceptionDispatchInfo.Throw(cause);
            }
            if (status != InlayStatus.Ok)
            {
                string message = Marshal.PtrToStringUTF8((IntPtr)Native.inlay_last_error());
                throw new InlayException(status, cause == null ? message : $"{message} ({cause.Message})", cause);
            }
            return result;
        }

        internal static void ThrowAfterCall(Exception exception) => fromCallback ??= exception;
    }
}
