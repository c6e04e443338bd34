using System;
using System.Runtime.InteropServices;
using System.Threading;

namespace Inlay.Interop
{
    /// <summary>A runtime's parallel-for, over <see cref="LoadOptions.ParallelFor"/>. One loop at a time.</summary>
    internal sealed unsafe class HostLoops
    {
        private static readonly inlay_parallel_for KeptAlive = Run;
        public static readonly IntPtr Callback = Marshal.GetFunctionPointerForDelegate(KeptAlive);

        private readonly Action<int, Action<int>> parallelFor;
        private readonly Action<int> body;
        private IntPtr task, data;
        private int unclaimed, unfinished;

        public HostLoops(Action<int, Action<int>> parallelFor)
        {
            this.parallelFor = parallelFor;
            body = _ => RunNextTask();
        }

        private bool RunNextTask()
        {
            int index = Interlocked.Decrement(ref unclaimed);
            if (index < 0)
            {
                return false;
            }
            ((delegate* unmanaged[Cdecl]<IntPtr, int, void>)task)(data, index);
            Interlocked.Decrement(ref unfinished);
            return true;
        }

        [MonoPInvokeCallback(typeof(inlay_parallel_for))]
        private static void Run(IntPtr user, int count, IntPtr task, IntPtr data)
        {
            HostLoops loops = UserData.Get<HostLoops>(user);
            (loops.task, loops.data, loops.unfinished) = (task, data, count);
            Volatile.Write(ref loops.unclaimed, count);
            try
            {
                loops.parallelFor(count, loops.body);
            }
            catch (Exception exception)
            {
                Calls.ThrowAfterCall(exception);
            }
            // The tasks use the caller's stack, so all must have ended even if the host's loop has broken off.
            while (Volatile.Read(ref loops.unfinished) > 0)
            {
                if (!loops.RunNextTask())
                {
                    Thread.Yield();
                }
            }
        }
    }
}
